"""The general engine, which groups any primitives into kernels."""
