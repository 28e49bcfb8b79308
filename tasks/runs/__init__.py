"""Manages a run's folder: its lock, and the config, metrics and report that it holds."""
