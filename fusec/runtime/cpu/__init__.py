"""Runs programs on the CPU, each call as one native call."""
