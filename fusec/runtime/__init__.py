"""Runs compiled programs on arrays."""
