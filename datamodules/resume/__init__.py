"""The record of a run that a checkpoint holds, its migrations, and going on from exactly where a run stopped."""
