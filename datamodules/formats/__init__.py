"""Reads rows, in the many formats and column names that data sets use, as typed prompts, replies and labels."""
