"""The facts behind `nodewise jobs` and `nodewise status JOB`."""
