"""Says what fused, and why the rest did not."""
