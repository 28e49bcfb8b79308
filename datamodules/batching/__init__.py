"""Plans the order of a split's examples, lays them out as batches, and serves those through a loader."""
