"""Computes the log-probs of frozen models, such as a reference or a teacher, once and adds them to the data."""
