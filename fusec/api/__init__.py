"""What users call: compile, jit, sessions and saved models."""
