"""The caller's side of a map: reading items, handing out tasks and taking results."""
