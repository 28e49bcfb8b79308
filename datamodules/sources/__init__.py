"""Reads files, folders and hub data sets as rows. It knows nothing of what a row means."""
