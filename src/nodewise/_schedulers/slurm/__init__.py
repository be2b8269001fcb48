"""The allocation, and every call of a Slurm command."""
