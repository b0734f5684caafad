"""The targets. Each has its description, costs, schedule and emitter."""
