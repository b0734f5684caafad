"""Matrix products."""

from fusec.dialects.dtypes import BF16
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.frontends.torch.ops.registry import Site, converts, require


@converts("mm", "bmm")
def matmul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    return a.apply(MatMul, b)


@converts("addmm", "baddbmm")
def addmm(site: Site, c: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    require(alpha != 0, "its factors must go unread")
    # The product is not rounded before c is added.
    y = a.widen().apply(MatMul, b.widen(), flushes=a.dtype is b.dtype is BF16)
    y = y if alpha == 1 else y * site.operand(alpha)
    if beta == 0:
        return y
    return y + (site.operand(c) if beta == 1 else site.operand(c) * site.operand(beta))
