"""What the ranks do together on their disks: the commit, recovery and the mirror. Imports no torch."""
