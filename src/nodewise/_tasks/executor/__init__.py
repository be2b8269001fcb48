"""`nw.Executor`: futures over the workers that `map` uses."""
