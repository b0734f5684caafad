"""Matrix products."""

from fusec.dialects.dtypes import F64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.frontends.einsum import einsum as summed_products
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import converts


@converts("MatMul")
def matmul(c: Context, a: Tensor, b: Tensor) -> Tensor:
    """A vector is a row on the left and a column on the right."""
    if min(a.rank, b.rank) == 0:
        raise FusecError(f"cannot multiply {a.spec} by {b.spec}")
    left = a.reshape((1, *a.shape)) if a.rank == 1 else a
    right = b.reshape((*b.shape, 1)) if b.rank == 1 else b
    c.sizes.unify(left.shape[-1], right.shape[-2])
    c.sizes.align(left.shape[:-2], right.shape[:-2])
    y = left.apply(MatMul, right)
    return y.reshape((*y.shape[:-2], *a.shape[-2:-1], *right.shape[-1:][: b.rank - 1]))


def swapped(x: Tensor) -> Tensor:
    return x if x.rank < 2 else x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])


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
    return summed_products(equation, operands, c.aligned)
