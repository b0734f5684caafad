"""Compiles a function into a program for each layout of its arguments, and dispatches calls."""
