"""Tiles a loop across its steps, so that a grid passes through the cache once for many."""
