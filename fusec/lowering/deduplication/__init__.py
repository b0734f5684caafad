"""Kernel deduplication: kernels that have the same canonical form are compiled once.

A kernel's canonical form leaves out all that a call supplies: which tensors it runs on, what they
and its sizes are named, and where in the source it came from. One table (`canonical.py`) finds the
first kernel of each form. It is consulted before each costly step, so that a duplicate skips it:

    fusion.region ──stage──> nests ──build──> loop.kernel ──tile──> loop.kernel ──> machine code
          │                    │                   │                    │
      regions.py            nests.py           kernels.py           kernels.py

A kernel that is built can also have numbers lifted out of it, as arguments (`lifting.py`), so that
more kernels share its form. `unrolled.py` does so across launches, for the steps of unrolled loops.
"""
