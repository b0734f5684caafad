"""Inlines the scalar functions that a user has numba compile. Importing `calls` turns it on."""
