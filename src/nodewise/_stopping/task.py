"""What a map's worker and the task that it runs tell each other about stopping.

Every worker imports this as it starts, so it imports nothing itself.
"""

asked_to_stop = False  # The worker sets it, and `should_stop` is then true.
was_told = False  # `should_stop` has said so. That task is then unfinished, whatever it returns.


def note_progress() -> None:
    """Called, from any thread, when the task has saved. The worker puts its own function here."""
