"""Divides rows: which are held out, which overlap with others, and which form a subset."""
