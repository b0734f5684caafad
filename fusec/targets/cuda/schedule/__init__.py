"""The GPU schedule, which turns loop nests into the code of one thread."""
