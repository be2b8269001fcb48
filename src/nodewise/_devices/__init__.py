"""The seam to CPUs and GPUs. Every call of a vendor, and every private name of torch, is in this folder."""
