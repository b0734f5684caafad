"""Translates vectorised kernels to LLVM IR."""
