"""Bounds on the size of generated code, which keep LLVM's time short on any target."""

WIDEST_VECTOR = 64
"""The most lanes in a vector, which may span several registers, and so in a panel."""
MOST_INTERLEAVED = 256
"""Strided stores become one shuffle, and LLVM never finishes one of a few thousand lanes."""
LONGEST_UNROLLED, MOST_COPIES = 8, 16
"""The longest loop that is unrolled, and the most copies of a body that unrolling makes."""
MOST_UNROLLED_STORES = 32
"""More stores to one buffer would be interleaved in a shuffle that takes LLVM too long."""
MOST_PARTS = 4
"""The most copies of a nest that are made for the parts in which its conditions differ."""
