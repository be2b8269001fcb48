"""`nodewise map`: shell commands as tasks."""
