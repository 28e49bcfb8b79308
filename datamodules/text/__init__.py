"""Text and messages to tokens with exact masks."""
