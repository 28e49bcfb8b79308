"""Records a run in its checkpoints, migrates old records, and resumes a run exactly where it stopped."""
