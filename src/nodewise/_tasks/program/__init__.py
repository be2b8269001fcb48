"""Brings the caller's program to its workers: the code of the user's modules, their values, and random draws."""
