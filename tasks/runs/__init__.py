"""A run's folder: whose it is, and the config, metrics and report that it holds."""
