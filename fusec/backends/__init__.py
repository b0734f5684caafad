"""Translates lowered kernels to machine code. Nothing here makes a scheduling decision."""
