"""Slurm behind the protocols, and every call of one of its commands."""
