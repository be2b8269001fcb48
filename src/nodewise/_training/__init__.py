"""Devices, torch's process group, and the helpers built on them."""
