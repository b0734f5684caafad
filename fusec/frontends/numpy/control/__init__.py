"""Makes Python's loops and branches the IR's, by interpreting a function's bytecode on tracers."""
