"""Named fusions, and the general engine that groups any graph into kernels."""
