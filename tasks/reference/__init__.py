"""Computes the log-probs of a loss's fixed models once, and adds them to the data."""
