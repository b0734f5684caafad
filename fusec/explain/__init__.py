"""The report that says what fused, and why the rest did not."""
