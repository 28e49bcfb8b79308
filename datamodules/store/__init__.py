"""Holds prepared examples in memory-mapped files, with the account of what happened to each row."""
