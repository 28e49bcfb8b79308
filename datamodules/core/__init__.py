"""Basics for every other folder: errors, examples, digests, ranks and atomic writes. It imports none of the others."""
