"""What nodewise asks of a scheduler. `protocols` says what that is, and `current` gives the one that is here."""
