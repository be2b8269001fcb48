"""`engine=nw.Slurm(...)`: the jobs that a map submits, keeps at work and cancels."""
