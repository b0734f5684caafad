"""Attention and its gradient."""

from typing import Any

import numpy as np

from fusec.api.ops import apply, as_operand
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.nn.attention import Attention, AttentionGrad
from fusec.frontends.numpy.ops import fix_length


def _has_integers(x: Any) -> bool:
    return as_operand(x).dtype.kind in "iu"


def _operands(q: Any, k: Any, v: Any, mask: Any, lengths: Any) -> list[Any]:
    """Returns the op's operands. Where heads are grouped, the trace fixes their numbers."""
    stacks = [x for x in (q, k, v) if np.ndim(x) > 2]
    if any(np.shape(x)[-3] != np.shape(stacks[0])[-3] for x in stacks):
        for x in stacks:
            fix_length(x, -3)
    if mask is not None and _has_integers(mask):
        raise FusecError("attention: a mask has i1 or float elements, and lengths are key_lengths")
    if lengths is not None:
        if not _has_integers(lengths):
            raise FusecError("attention: key_lengths must be integers")
        if np.ndim(lengths):
            lengths = np.expand_dims(as_operand(lengths), (-3, -2, -1))
    return [q, k, v, *(x for x in (mask, lengths) if x is not None)]


def _params(is_causal: bool, **reals: float | None) -> dict[str, Any]:
    return {"causal": bool(is_causal)} | {n: float(x) for n, x in reals.items() if x is not None}


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    key_lengths: Any = None,
) -> Array:
    """Returns `softmax(q @ k.mT * scale + mask) @ v`, or zeros for a query that sees no key.

    A boolean mask is true where a query may see a key. Heads of q may share those of k and v.
    Each item of the batch has only its first `key_lengths` keys, whatever the others hold.
    """
    params = _params(is_causal, scale=scale, softcap=softcap)
    y, _ = apply(Attention, *_operands(q, k, v, mask, key_lengths), **params)
    return y


def attention_grad(
    dy: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    key_lengths: Any = None,
) -> tuple[Array, Array, Array]:
    """Returns `(dq, dk, dv)`."""
    params = _params(is_causal, scale=scale, softcap=softcap)
    return apply(AttentionGrad, dy, *_operands(q, k, v, mask, key_lengths), **params)
