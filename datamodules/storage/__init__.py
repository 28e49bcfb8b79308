"""The memory-mapped cache of prepared examples."""
