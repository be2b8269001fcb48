"""Checkpoints: who writes what, the stored format, the commit, and recovery."""
