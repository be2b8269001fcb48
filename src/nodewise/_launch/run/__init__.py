"""`nodewise run` and `nw.spawn`: a launcher, one agent on each node, and the agents' ranks.

The launcher decides and prints. An agent only starts, signals and ends its node's ranks, and relays what they
write. The two speak over the agent's standard input and output, directly or through srun, so they need no port.
"""
