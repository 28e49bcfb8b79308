"""A stock transformers model, run on any layout, with the proof that the result is the same."""
