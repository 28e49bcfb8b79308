"""Stores prepared examples in memory-mapped files, with a report of what happened to each row."""
