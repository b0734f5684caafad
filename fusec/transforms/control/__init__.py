"""The passes that prepare loops, branches and calls for fusion."""
