"""Runs a stock transformers model on a batch of any layout, and proves each shortcut first. It knows no task."""
