"""What every other folder builds on: errors, examples, digests, ranks and safe writing. It imports nothing of ours."""
