"""Finds the Python numbers that do not fit the type of the tensors beside them.

Some of torch's kernels raise for such a number, some wrap it and some compare it exactly. So an op
that has one is neither decomposed nor converted, and torch's own kernel decides.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusec._private.torch import schema_of_op, tree_leaves
from fusec.frontends.torch.nodes import aten

_WRAPPING = {aten.mul.Scalar, aten.div.Scalar}
"""The ops that take their number as a tensor. Gradients of means use them with any count."""


def _may_overflow(number: Any, dtype: torch.dtype) -> bool:
    if dtype is torch.bool or dtype.is_complex:
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if isinstance(number, torch.SymInt):
        return limits.max < torch.iinfo(torch.int64).max
    if isinstance(number, torch.SymFloat):
        return dtype is not torch.float64
    if isinstance(number, float) and not math.isfinite(number):
        return not dtype.is_floating_point
    return isinstance(number, int | float) and not limits.min <= number <= limits.max


def has_unfit_number(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any = ()
) -> bool:
    """Returns whether a number may overflow the tensors' type.

    A symbolic one counts if any later call could make it overflow.
    """
    if (schema := schema_of_op(op)) is None or op in _WRAPPING:
        return False
    slots = schema.arguments
    given = {**dict(zip((slot.name for slot in slots), args, strict=False)), **kwargs}
    kind = "float" if op is aten.nan_to_num.default else "number"
    numbers = [given.get(slot.name) for slot in slots if kind in str(slot.type)]
    if not numbers:
        return False
    tensors = [x for x in tree_leaves((given, results)) if isinstance(x, torch.Tensor)]
    dtypes = {x.dtype for x in tensors} | {given.get("dtype") or torch.bool}
    return any(_may_overflow(x, dtype) for x in tree_leaves(numbers) for dtype in dtypes)
