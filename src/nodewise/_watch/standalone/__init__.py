"""The monitor as a process of its own, for ranks that another launcher has started.

    rank --+
    rank --+-- monitor --+
                         +-- head, a thread in the monitor of rank 0
    rank --+-- monitor --+
    rank --+

`seating` decides which ranks share a monitor. `in_rank` runs in each rank, `entry` and `process` in each monitor,
and `head` judges for the whole job.
"""
