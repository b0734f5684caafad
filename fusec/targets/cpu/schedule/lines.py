"""How a buffer's elements lie in the target's cache lines."""

from xdsl.ir import SSAValue

from fusec.dialects.loop import element_of
from fusec.dialects.target import target_of


def elements_per_line(buffer: SSAValue) -> int:
    return target_of(buffer).line_bytes // element_of(buffer).numpy.itemsize
