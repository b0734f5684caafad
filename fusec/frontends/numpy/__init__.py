"""Runs a NumPy function once on tracers, and records what it does as a graph."""
