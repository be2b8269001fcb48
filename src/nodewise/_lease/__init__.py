"""The lease by which one live process at a time writes to a folder of checkpoints or of journals.

The folder's highest numbered file of a kind is the lease. It is made exclusively, names its owner, is locked, and keeps
changing. An owner that is wrongly given up finds its successor's file and stops, so no data depends on a verdict here.
"""
