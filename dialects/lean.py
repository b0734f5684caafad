"""The old place of what is now in `fusec._private.xdsl`."""

from fusec._private.xdsl import LeanOperation, append, blocks_in, new_op, walk

__all__ = ["LeanOperation", "append", "blocks_in", "new_op", "walk"]
