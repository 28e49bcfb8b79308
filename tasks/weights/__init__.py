"""Loads a model's weights, with any adapters, new tokens, quantization and sharding."""
