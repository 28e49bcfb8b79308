"""Sources to rows, and rows to typed fields."""
