"""The ways into fusec from Python."""
