"""What the runs of all models share: the optimizer, the layout, memory limits, signals and failures."""
