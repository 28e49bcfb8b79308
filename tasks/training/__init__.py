"""Training code that all models share: the optimizer, memory limits, signals, run checks and failure messages."""
