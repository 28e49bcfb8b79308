"""Reads files as rows, and the many spellings in a row as typed fields, messages and pairs."""
