"""One node's worker processes."""
