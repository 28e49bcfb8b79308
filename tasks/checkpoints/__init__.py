"""What a run stores: the checkpoint format, its migrations, and exports for stock transformers."""
