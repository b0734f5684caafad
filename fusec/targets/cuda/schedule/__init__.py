"""The GPU schedule: from loop nests to the code of one thread."""
