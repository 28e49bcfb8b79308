"""Runs a task on its rows, caches the examples, and serves them as splits that account for every row."""
