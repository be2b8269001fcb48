"""Starting and stopping ranks, on this machine and through Slurm."""
