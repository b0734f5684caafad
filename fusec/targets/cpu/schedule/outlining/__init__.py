"""Moves the host's loops of small steps into kernels."""
