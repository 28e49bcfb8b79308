"""Examples to epoch plans, and plans to batches."""
