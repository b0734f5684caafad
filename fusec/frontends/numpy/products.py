"""NumPy's sums of products, other than the ufuncs."""

import string
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError, FusecTypeError, FusecValueError
from fusec.dialects.graph import products
from fusec.dialects.graph.complex import Complex
from fusec.dialects.nn.correlation import correlated
from fusec.frontends.numpy.operands import as_array, as_integer, as_tensor, common_type, deliver
from fusec.frontends.numpy.rearranging import diagonal, stack
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.trace import current_trace, dtype_of
from fusec.frontends.numpy.view_steps import Derived
from fusec.frontends.numpy.views import derived, transpose

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def _spelt(*arguments: Any) -> tuple[Any, ...]:
    """Returns subscripts and operands, given operands that each precede a list of their labels."""

    def term(labels: Any) -> str:
        return "".join("..." if n is Ellipsis else _LETTERS[as_integer(n)] for n in labels)

    output = f"->{term(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(term, arguments[1::2])) + output, *arguments[:-1:2]


@implements(np.einsum)
def einsum(*arguments: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    subscripts, *operands = arguments if isinstance(arguments[0], str) else _spelt(*arguments)
    needed = common_type(*operands, weak=False)
    common = needed if dtype is None else dtype_of(dtype)
    if not all(np.can_cast(as_array(x).dtype, common.numpy) for x in operands):
        raise FusecTypeError(f"cannot cast {needed.numpy} to {common.numpy} by the rule 'safe'")
    tensors = [as_tensor(operand, common) for operand in operands]
    shapes, take = current_trace().shapes, partial(np.einsum, subscripts)
    result = products.einsum(subscripts, tensors, shapes, is_guarded=True)
    if len(operands) == 1 and out is None and result.rank:
        # With nothing to sum, NumPy gives a view.
        probe = np.zeros((1,) * tensors[0].rank)
        if (x := as_array(operands[0])).tensor.dtype is common and take(probe).base is probe:
            if result.rank == x.ndim:
                numbered = take(np.broadcast_to(0, range(2, x.ndim + 2)))
                return transpose(x, [size - 2 for size in numbered.shape])
            step = Derived("einsum", lambda t: products.einsum(subscripts, [t], shapes), take)
            return derived(x, step)
    return deliver(result, out, casting="safe")


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    if len(matrices := [*map(as_array, arrays)]) < 2:
        raise FusecValueError("multi_dot needs at least two arrays")
    if len(matrices) == 2:
        return dot(matrices[0], matrices[1], out)
    if len(matrices) >= len(_LETTERS):
        raise FusecError(f"multi_dot takes fewer than {len(_LETTERS)} arrays")
    terms = [_LETTERS[n : n + 2] for n in range(len(matrices))]
    terms[0], terms[-1] = terms[0][matrices[0].ndim == 1 :], terms[-1][: matrices[-1].ndim]
    if any(x.ndim != len(term) or not term for x, term in zip(matrices, terms, strict=True)):
        raise FusecValueError("multi_dot takes matrices, and vectors at the ends")
    for left, right in pairwise(matrices):
        if left.shape[-1] != right.shape[0]:  # An einsum would stretch a length of 1.
            raise FusecValueError("multi_dot needs as many columns as the next array has rows")
    return einsum(",".join(terms), *matrices, out=out)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.cross)
def cross(a: Any, b: Any, *, axis: int | None = None) -> Any:
    axis = -1 if axis is None else axis
    (ax, ay, az), (bx, by, bz) = (np.moveaxis(x, axis, 0) for x in (a, b))
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    x, y = as_array(a), as_array(b)
    if 0 in (x.ndim, y.ndim):
        return np.multiply(x, y, out=out)
    product = np.matmul(x, y) if y.ndim <= 2 else np.tensordot(x, y, ([-1], [-2]))
    return deliver(as_tensor(product), out, casting="no")


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return np.tensordot(a, b, ([-1], [-1]))[()] if np.ndim(a) and np.ndim(b) else dot(a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return dot(as_array(a).ravel().conj(), as_array(b).ravel())


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    left, right = (as_array(x)[(None,) * (rank - np.ndim(x))] for x in (a, b))
    blocks = left[(slice(None), None) * rank] * right[(None, slice(None)) * rank]
    return blocks.reshape([m * n for m, n in zip(left.shape, right.shape, strict=True)])


def _correlated(a: Any, v: Any, mode: str) -> Any:
    """Returns the correlation of `a` with `v`, which must be no longer."""
    dtype = common_type(a, v)
    if dtype.is_complex:
        (p, q), (r, s) = ((x.real, x.imag) for x in (a.astype(dtype.numpy), v.astype(dtype.numpy)))
        pr, qs, ps, qr = (
            _correlated(x, y, mode).tensor for x, y in ((p, r), (q, s), (p, s), (q, r))
        )
        return deliver((pr - qs).apply(Complex, ps + qr), None)
    x, taps = (as_tensor(each, I64 if dtype is BOOL else dtype.working) for each in (a, v))
    (count,) = taps.shape
    margins = {
        "valid": (0, 0),
        "same": (count // 2, count - 1 - count // 2),
        "full": (count - 1,) * 2,
    }
    if mode not in margins or count == 0:
        raise FusecValueError(
            f"needs arrays that are not empty, and a mode among {', '.join(margins)}"
        )
    before, after = margins[mode]
    return deliver(correlated(x, taps, before, after, current_trace().shapes).cast(dtype), None)


def _vectors(*arrays: Any) -> list[Any]:
    if any(np.ndim(x) > 1 for x in arrays):
        raise FusecValueError("needs arrays of one axis")
    return [as_array(x).reshape(-1) for x in arrays]


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if 0 in (np.ndim(a), np.ndim(v)):
        raise FusecValueError("needs arrays of one axis")
    a, v = _vectors(a, as_array(v).conj())
    return _correlated(v, a, mode)[::-1].copy() if v.size > a.size else _correlated(a, v, mode)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _vectors(a, v)
    return _correlated(v, a[::-1], mode) if v.size > a.size else _correlated(a, v[::-1], mode)
