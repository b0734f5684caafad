"""Matrix products."""

from fusec.dialects.dtypes import F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import products
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import swapped
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import converts


@converts("MatMul")
def matmul(c: Context, a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(a, b, c.sizes)


@converts("Gemm")
def gemm(
    c: Context,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(c, (swapped(a) if transA else a).widen(), (swapped(b) if transB else b).widen())
    if a.dtype.is_integer and not (alpha.is_integer() and beta.is_integer()):
        y = y.cast(F64)
    y = y if alpha == 1 else y * alpha
    if addend is not None and beta != 0:
        addend = addend.cast(y.dtype)
        y = c.apply(ew.Add, y, addend if beta == 1 else addend * beta)
    return y.cast(a.dtype)


@converts("Einsum")
def einsum(c: Context, *operands: Tensor, equation: str) -> Tensor:
    return products.einsum(equation, operands, c.sizes)
