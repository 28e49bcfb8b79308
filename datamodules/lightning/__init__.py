"""What a DataModule needs in order to work under a Lightning Trainer: saved options, checks and exact resumption."""
