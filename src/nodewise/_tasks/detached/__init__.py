"""Maps that you can leave: `nw.start`, the job that drives one, and `nw.Run`."""
