"""Finds the range of keys that each query of an attention can see.

A key is hidden only if leaving it out changes no result. Its weight must be exactly 0, and whatever
that weight multiplies must be finite. Both follow from the greatest magnitudes of the operands.
A cache is too large to search for those, so its keys are hidden by the masks alone.
"""

import math
from collections.abc import Sequence

import numpy as np

from fusec.dialects.dtypes import F16, I32, I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.reductions import Min
from fusec.dialects.index import Index

UNDERFLOW = 1024
"""The exponential of anything this far below 0 is 0, in every type."""
ROUNDING = 2**-10
"""A bound on the relative error of adding the masks to a score."""


def greatest_term(*factors: Tensor) -> Tensor:
    """Returns a bound on the dot products of these tensors' rows. It is NaN if an element is."""
    first, *rest = (abs(x.widen()).max(range(x.rank)) for x in factors)
    return math.prod(rest, start=first) * factors[0].shape[-1]


def margin_for(scores: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Returns how far below a row's greatest a mask must be to hide a key, given bounds on the
    scores and on what the weights multiply. It is not finite unless all of those are.
    """
    return sum((4 * each * 0 for each in others), start=4 * abs(scores) + UNDERFLOW)


def margin_of_masks(q: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """Returns a margin that only `-inf`, or about the lowest number of a type, exceeds."""
    types = (x.dtype for x in (q, *masks) if x.dtype.is_float)
    greatest = min(float(np.finfo((x if x is F16 else x.working).numpy).max) for x in types)
    return q.builder.fill(0.9 * greatest, q.dtype.working)


def causal_range(scores: Tensor, past: Index, margin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the range where the only mask is causal, and every query sees the first key."""
    stop = scores.positions(-2, I64) + (past + 1)
    return stop.like(0), select(margin.apply(ew.IsFinite), stop, scores.shape[-1])


def masked_range(bias: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the range, given what the masks make of scores of 0."""
    greatest, keys = bias.max([-1], keepdims=True), bias.positions(-1, I32)
    is_hidden = bias < greatest - (margin + abs(greatest) * ROUNDING)
    first = select(is_hidden, I32.limits[1], keys).reduce(Min, [-1], keepdims=True)
    last = select(is_hidden, 0, keys).max([-1], keepdims=True)
    # Positions of 32 bits take half the instructions, and wrap around only in longer rows.
    fits = margin.builder.fill(bias.shape[-1], I64) < I32.limits[1]
    return select(fits, first.cast(I64), 0), select(fits, last.cast(I64) + 1, bias.shape[-1])
