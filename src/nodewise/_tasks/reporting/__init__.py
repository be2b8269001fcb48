"""Progress, `nodewise status` and its page."""
