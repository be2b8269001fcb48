"""`nodewise doctor`: each rank looks around, and rank 0 judges what they all saw."""
