"""The `fusec` and `fusec-opt` commands."""
