"""The ways in which orders reach other nodes."""
