"""Expands the ops that do the same to both parts of complex numbers: movements, stores and sums."""

from typing import Any

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.compaction import Compress
from fusec.dialects.graph.complex import AsComplex
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.graph.movement import (
    After,
    Concat,
    Gather,
    Movement,
    Reshape,
    Slice,
    Transpose,
    UpdateSlice,
)
from fusec.dialects.graph.reductions import CumSum, Sum
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Assign, Barrier, Copy
from fusec.dialects.tensors import Spec, pairs_spec
from fusec.transforms.complex.forms import Expansion, is_paired, pairs, planes


def _for_pairs(op: GraphOp) -> dict[str, Any]:
    """Returns the op's parameters for operands with a last axis of pairs, which stays as it is."""
    rank, params = op.operand_specs[0].rank, op.stated
    added = {"start": 0, "size": 2, "step": 1, "permutation": rank, "order": rank}
    params |= {name: (*params[name], last) for name, last in added.items() if name in params}
    if isinstance(op, Concat | Compress):
        params["axis"] = op.axis % rank
    return params | ({"spec": pairs_spec(op.spec)} if op.declares_type else {})


class MovePairs(Expansion[GraphOp]):
    """f(as_complex(x)) = as_complex(f(x)), for a view or an update of interleaved data.

    So an update of part of an argument stores only that part.
    """

    root = (
        Reshape,
        Transpose,
        Slice,
        UpdateSlice,
        Concat,
        Gather,
        Scatter,
        Compress,
        Barrier,
        Assign,
    )

    def expanded(self, op: GraphOp, *operands: Tensor) -> list[Tensor] | None:
        if not all(map(is_paired, operands if isinstance(op, Concat) else operands[:1])):
            return None
        paired = (pairs(x) if x.dtype.is_complex else x for x in operands)
        results = operands[0].builder.results(type(op), *paired, **_for_pairs(op))
        return [x.apply(AsComplex) for x in results]


class AwaitPlanes(Expansion[After]):
    """An op that waits for a complex tensor waits for its planes."""

    root = After

    def expanded(self, op: After, *operands: Tensor) -> list[Tensor] | None:
        if not any(x.dtype.is_complex for x in operands[1:]):
            return None
        awaited = (y for x in operands[1:] for y in (planes(x) if x.dtype.is_complex else [x]))
        return [operands[0].apply(After, *awaited)]


class ApplyToPlanes(Expansion[GraphOp]):
    """f(re + i im) = f(re) + i f(im), for a movement or a sum."""

    root = (Movement, Gather, Scatter, Compress, Copy, Barrier, Sum, CumSum)

    def expanded(self, op: GraphOp, *operands: Tensor) -> list[Tensor]:
        spec = Spec(op.spec.shape, op.spec.dtype.real) if op.declares_type else None
        split = (planes(x) if x.dtype.is_complex else (x, x) for x in operands)
        results = (
            x.apply(type(op), *rest, spec=spec, **op.stated)
            for x, *rest in zip(*split, strict=True)
        )
        return [Parts(*results).joined()]
