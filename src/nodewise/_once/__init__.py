"""Doing things once per job, node or filesystem."""
