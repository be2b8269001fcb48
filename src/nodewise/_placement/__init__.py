"""Where a process is, read from its environment. Nothing here connects to anything."""
