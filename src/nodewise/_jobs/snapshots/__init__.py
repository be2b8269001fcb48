"""Snapshots: a job runs the code and the settings that it was submitted with.

`project`, `settings` and `command` find the files, and `taking` copies them. In the job, `hook` has each Python use the
copy of a file that was edited, and `start` stops the job if there is an edit that no copy can stand in for.
"""
