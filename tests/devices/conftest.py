from checkpoint.conftest import jobs, process_is_left_as_it_was, said

__all__ = ["jobs", "process_is_left_as_it_was", "said"]
