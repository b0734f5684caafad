"""Passes on loops at graph level: clean-up, dependence analysis and batching."""
