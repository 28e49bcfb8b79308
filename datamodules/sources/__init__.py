"""Reads files, folders and hub data sets as rows, without interpreting their columns."""
