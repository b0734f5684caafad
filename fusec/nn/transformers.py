"""Attention and its gradient."""

from typing import Any

import numpy as np

from fusec.api.ops import apply
from fusec.dialects.dtypes import Array
from fusec.dialects.nn.attention import Attention, AttentionGrad
from fusec.frontends.numpy.ops import fix_length


def _operands(q: Any, k: Any, v: Any, mask: Any) -> list[Any]:
    """Returns the op's operands. Where heads are grouped, the trace fixes their numbers."""
    stacks = [x for x in (q, k, v) if np.ndim(x) > 2]
    if any(np.shape(x)[-3] != np.shape(stacks[0])[-3] for x in stacks):
        for x in stacks:
            fix_length(x, -3)
    return [q, k, v] if mask is None else [q, k, v, mask]


def _params(is_causal: bool, scale: float | None) -> dict[str, Any]:
    return {"causal": bool(is_causal), "scale": None if scale is None else float(scale)}


def attention(
    q: Any, k: Any, v: Any, mask: Any = None, *, is_causal: bool = False, scale: float | None = None
) -> Array:
    """Returns `softmax(q @ k.mT * scale + mask) @ v`, or zeros for a query that sees no key.

    A boolean mask is true where a query may see a key. Heads of q may share those of k and v.
    """
    y, _ = apply(Attention, *_operands(q, k, v, mask), **_params(is_causal, scale))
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
) -> tuple[Array, Array, Array]:
    """Returns `(dq, dk, dv)`."""
    return apply(AttentionGrad, dy, *_operands(q, k, v, mask), **_params(is_causal, scale))
