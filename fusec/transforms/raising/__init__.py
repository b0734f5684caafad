"""Raises functions that a model spells out in primitives to their composites."""
