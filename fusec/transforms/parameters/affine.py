"""Ops that scale and shift a tensor by constants, and the views that such a step can cross."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.movement import Broadcast, Reshape, Transpose, matching_runs
from fusec.dialects.index import Indices, product
from fusec.dialects.nn.channels import BatchNorm, BiasAdd, PerChannel
from fusec.dialects.tensors import spec_of
from fusec.transforms.constants import is_constant, value_of
from fusec.transforms.simplify import uniform_value

LARGEST_FACTOR = 1 << 20


class Term(NamedTuple):
    """A scale or a shift by `factor`, which is in f64 and has the tensor's rank."""

    is_scale: bool
    factor: Array


@dataclass(frozen=True)
class Step:
    op: GraphOp
    terms: list[Term]


def composed(terms: Sequence[Term], rank: int) -> tuple[Array, Array]:
    """Returns the one scale and shift that equal the terms applied in turn."""
    scale, shift = np.ones((1,) * rank), np.zeros((1,) * rank)
    with np.errstate(all="ignore"):
        for is_scale, factor in terms:
            scale, shift = (scale * factor, shift * factor) if is_scale else (scale, shift + factor)
    return scale, shift


def factor_of(value: SSAValue, rank: int) -> Array | None:
    """Returns a small constant in f64, at this rank, or None for any other value."""
    while isinstance(value.owner, Broadcast):
        value = value.owner.operands[0]
    size = spec_of(value).size
    if (number := uniform_value(value)) is not None:
        array = np.array(number, np.float64)
    elif isinstance(size, int) and 0 < size <= LARGEST_FACTOR and is_constant(value):
        try:
            array = value_of(value).astype(np.float64)
        except FusecError:
            return None  # An index is out of bounds, which is for the program's run to report.
    else:
        return None
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _per_channel_terms(op: PerChannel) -> list[Term] | None:
    rank = op.spec.rank
    shape = [-1 if axis == op.axis % rank else 1 for axis in range(rank)]
    vectors = [factor_of(operand, 1) for operand in op.operands[1:]]
    factors = [vector.reshape(shape) for vector in vectors if vector is not None]
    if len(factors) < len(vectors):
        return None
    if not isinstance(op, BatchNorm):
        return [Term(False, factors[0])]
    gamma, beta, mean, variance = factors
    scale = gamma / np.sqrt(variance + op.spec.dtype.working.round(op.epsilon))
    return [Term(False, -mean), Term(True, scale), Term(False, beta)]


def _arithmetic_terms(op: GraphOp, position: int) -> list[Term] | None:
    if (factor := factor_of(op.operands[1 - position], op.spec.rank)) is None:
        return None
    if isinstance(op, ew.Add | ew.Mul):
        return [Term(isinstance(op, ew.Mul), factor)]
    if position == 0:
        return [Term(True, 1 / factor) if isinstance(op, ew.Div) else Term(False, -factor)]
    negation = Term(True, np.full((1,) * factor.ndim, -1.0))
    return [negation, Term(False, factor)] if isinstance(op, ew.Sub) else None


def step_of(op: Operation, x: SSAValue) -> Step | None:
    """Returns the scales and shifts that the op applies to x, or None if it does anything else."""
    if not isinstance(op, GraphOp) or not op.results or op.result.type != x.type:
        return None
    terms, position = None, list(op.operands).index(x)
    with np.errstate(all="ignore"):
        if isinstance(op, ew.Add | ew.Sub | ew.Mul | ew.Div):
            terms = _arithmetic_terms(op, position)
        elif isinstance(op, BiasAdd) or (isinstance(op, BatchNorm) and not op.training):
            terms = _per_channel_terms(op) if position == 0 else None
    return None if terms is None else Step(op, terms)


def _reshaped(factor: Array, old: Indices, new: Indices) -> Array | None:
    stretched: list[int] = []
    shape: list[int] = []
    for old_run, new_run in matching_runs(old, new):
        if set(factor.shape[len(stretched) : len(stretched) + len(old_run)]) <= {1}:
            old_run, new_run = (1,) * len(old_run), (1,) * len(new_run)
        elif not all(isinstance(size, int) for size in (*old_run, *new_run)):
            return None
        stretched += concrete(old_run)
        shape += concrete(new_run)
    if concrete([product(stretched)])[0] > LARGEST_FACTOR:
        return None
    factor = np.broadcast_to(factor, stretched).reshape(shape)
    for axis in range(factor.ndim):
        first = factor.take([0], axis)
        if (factor.view(np.uint64) == first.view(np.uint64)).all():
            factor = first
    return factor


def carried(factor: Array, view: Reshape | Transpose, forwards: bool) -> Array | None:
    """Converts a factor of the view's operand into one of its result, or the reverse."""
    if isinstance(view, Transpose):
        return factor.transpose(view.permutation if forwards else np.argsort(view.permutation))
    shapes = view.operand_specs[0].shape, view.spec.shape
    return _reshaped(factor, *(shapes if forwards else shapes[::-1]))
