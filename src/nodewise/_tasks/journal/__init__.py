"""The `resume` folder: its records, its keys and who is writing it."""
