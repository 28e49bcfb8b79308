"""What the user gets to read about a split: the report of `inspect`, and the file that `predict` writes."""
