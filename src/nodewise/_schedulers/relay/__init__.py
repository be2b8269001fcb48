"""Starts a step where nothing can be taken for granted: over ssh, in a container, or with another Python.

The *relay* is the one process on this machine that stands for such a step. Its children are *carriers*: an ssh for
each host, one srun for all, or a shell here. Each copy first reports on its folder, its Python and its nodewise. Only
when all are fit do they get their variables and their command, on standard input, so that no command line has a secret.
"""
