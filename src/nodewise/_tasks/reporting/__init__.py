"""How a run is going: told as it runs, and read from its journal for `nodewise status`."""
