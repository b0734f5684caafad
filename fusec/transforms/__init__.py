"""Rewrites of the graph that are not fusions, and the machinery that all patterns share."""
