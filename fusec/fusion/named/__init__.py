"""The named fusions, each a pattern that makes a composite."""
