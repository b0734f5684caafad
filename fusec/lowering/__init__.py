"""Lowers fusion regions to loop nests, and holds what the targets' schedules share."""
