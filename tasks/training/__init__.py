"""The parts of a training run that all models share: weights, optimizer, metrics, the reference pass and signals."""
