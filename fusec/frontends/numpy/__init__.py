"""Runs a NumPy function once on stand-ins for its arrays, and records what it does as a graph."""
