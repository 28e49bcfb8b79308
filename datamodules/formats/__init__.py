"""Reads the many shapes and spellings in which rows are published as typed prompts, replies and labels."""
