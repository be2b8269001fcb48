from checkpoint.conftest import process_is_left_as_it_was, said

__all__ = ["process_is_left_as_it_was", "said"]
