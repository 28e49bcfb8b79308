"""Writes what the user reads about a split: the report of `inspect`, and the output file of `predict`."""
