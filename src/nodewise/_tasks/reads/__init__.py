"""Watches what a task really uses: files, folders, programs, variables and installed packages."""
