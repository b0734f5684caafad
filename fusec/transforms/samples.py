"""Lets a variance start before its operand is finished, and so join a contraction's epilogue.

It measures from a sample of the operand. A row of the contraction, by itself, makes that sample.
"""

from collections.abc import Collection

from xdsl.ir import SSAValue

from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Reshape, Sample, Transpose
from fusec.dialects.index import Indices, product, variable
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import Spec, normalize_axes, spec_of
from fusec.transforms.patterns import Identity

LONGEST_EPILOGUE = 8


def _sampled_shape(value: SSAValue, axes: Collection[int]) -> Indices:
    return tuple(1 if a in axes else size for a, size in enumerate(spec_of(value).shape))


def _steps(value: SSAValue, axes: Collection[int]) -> list[Collection[int]] | None:
    """Returns the axes to sample in each operand, if the value's op can work on samples."""
    op, shape = value.owner, _sampled_shape(value, axes)
    if isinstance(op, Elementwise) and is_plain(op):
        return [[a - len(shape) + x.rank for a in axes] for x in op.operand_specs]
    if isinstance(op, Contract) and is_plain(op):
        kept = op.kept(tuple(range(len(op.domain))))
        sampled = [axis for axis in range(len(op.domain)) if axis in map(kept.__getitem__, axes)]
        return [sampled] * len(op.operands) if set(op.long_axes[-1:]).isdisjoint(sampled) else None
    if isinstance(op, (Reshape, Transpose)):
        index = op.source(tuple(0 if n == 1 else variable(f"i{a}") for a, n in enumerate(shape)))
        fixed = [axis for axis, at in enumerate(index) if at == 0]
        return [fixed] if product(_sampled_shape(op.operands[0], fixed)) == product(shape) else None
    return None


def _leads_to_contraction(value: SSAValue, axes: Collection[int], depth: int) -> bool:
    if not depth or (steps := _steps(value, axes)) is None:
        return False
    operands = zip(value.owner.operands, steps, strict=True)  # type: ignore[union-attr]
    return isinstance(value.owner, Contract) or any(
        _leads_to_contraction(x, each, depth - 1) for x, each in operands
    )


def _sample(builder: GraphBuilder, value: SSAValue, axes: Collection[int], depth: int) -> Tensor:
    op, shape = value.owner, _sampled_shape(value, axes)
    if not _leads_to_contraction(value, axes, depth):
        x = Tensor(builder, value)
        return x if x.shape == shape else x.slice([0] * x.rank, shape)
    assert isinstance(op, (Elementwise, Contract, Reshape, Transpose))
    steps = zip(op.operands, _steps(value, axes) or (), strict=True)
    depth = 0 if isinstance(op, Contract) else depth - 1
    operands = [_sample(builder, x, each, depth) for x, each in steps]
    spec = Spec(shape, op.spec.dtype) if op.declares_type else None
    return builder.op(type(op), *operands, spec=spec, **op.stated)


class SampleContraction(Identity[Sample]):
    """sample(f(contract(a, b))) = f(contract(sample(a), b))"""

    root = Sample

    def equivalent(self, op: Sample, *operands: Tensor) -> Tensor | None:
        (x,) = operands
        axes = normalize_axes(op.axes, x.rank)
        if not _leads_to_contraction(x.value, axes, LONGEST_EPILOGUE):
            return None
        return _sample(x.builder, x.value, axes, LONGEST_EPILOGUE)
