"""The passes that work on weights. They make new parameters, and never change one."""
