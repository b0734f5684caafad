"""The CPU's schedule: tiles, tasks and vectors."""
