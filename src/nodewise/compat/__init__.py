"""Other libraries' names over nodewise: one module for each, so that switching takes one import."""
