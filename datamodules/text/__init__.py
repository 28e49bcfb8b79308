"""Turns text and messages into tokens, with exact masks of what is trained."""
