"""The old place of what is now in `fusec.lowering.deduplication`."""

from fusec.lowering.deduplication.canonical import fingerprint
from fusec.lowering.deduplication.kernels import ShareKernels

__all__ = ["ShareKernels", "fingerprint"]
