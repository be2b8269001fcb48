"""Digests of what a function does, by which a later run knows whether its results still hold."""
