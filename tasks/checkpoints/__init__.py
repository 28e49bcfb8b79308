"""Reads and writes checkpoint files, and exports a model for stock transformers and PEFT."""
