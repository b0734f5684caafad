"""Norms."""

from collections.abc import Sequence

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import moved, repeated
from fusec.dialects.nn import norms
from fusec.dialects.nn.channels import BatchNorm, BatchNormReduce
from fusec.dialects.nn.windowed import Axis, padded, windows
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported, element_type
from fusec.frontends.onnx.ops.registry import axis_of, converts


def _per_channel(c: Context, x: Tensor, vectors: Sequence[Tensor]) -> list[Tensor]:
    for vector in vectors:
        c.sizes.match(vector.shape, x.shape[1:])
    return [vector.cast(x.dtype.working) for vector in vectors]


@converts("BatchNormalization")
def batch_norm(
    c: Context,
    x: Tensor,
    *vectors: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    if c.opset < 14 and c.output_count > 1:
        raise Unsupported("unsupported ops: BatchNormalization in training, before opset 14")
    channels = x.reshape((*x.shape, 1)) if x.rank == 1 else x
    gamma, beta, *running = _per_channel(c, channels, vectors)
    used = c.builder.results(BatchNormReduce, channels)[:2] if training_mode else running
    y, *_ = c.builder.results(
        BatchNorm, channels, gamma, beta, *used, epsilon=epsilon, training=False
    )
    updated = [
        (old * momentum + new * (1 - momentum)).cast(vectors[2].dtype)
        for old, new in zip(running, used, strict=True)
        if training_mode
    ]
    return [y.reshape(x.shape), *updated]


@converts("InstanceNormalization")
def instance_norm(c: Context, x: Tensor, *weights: Tensor, epsilon: float = 1e-5) -> Tensor:
    gamma, beta = _per_channel(c, x, weights)
    return x.apply(norms.GroupNorm, gamma, beta, groups=c.sizes.fix(x.shape[1]), epsilon=epsilon)


@converts("GroupNormalization")
def group_norm(
    c: Context,
    x: Tensor,
    *weights: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    each = c.sizes.divide(x.shape[1], num_groups)
    if c.opset < 21:  # It had a weight for each group.
        weights = tuple(repeated(w, 0, each) for w in weights)
    gamma, beta = _per_channel(c, x, weights)
    return x.apply(norms.GroupNorm, gamma, beta, groups=num_groups, epsilon=epsilon)


def _row_norm(
    op_class: type[GraphOp],
    c: Context,
    x: Tensor,
    weights: Sequence[Tensor],
    axis: int,
    epsilon: float,
) -> Tensor:
    axis = axis_of(x, axis)
    c.sizes.align(x.shape, *(w.shape for w in weights))
    if all(w.shape == x.shape[axis:] and w.dtype is x.dtype for w in weights):
        return x.apply(op_class, *weights, axis=axis, epsilon=epsilon)
    y = x.widen().apply(op_class, axis=axis, epsilon=epsilon)
    for weight, combine in zip(weights, (ew.Mul, ew.Add), strict=False):
        y = y.apply(combine, weight.cast(y.dtype))
    return y.cast(weights[0].dtype)


@converts("LayerNormalization")
def layer_norm(
    c: Context,
    x: Tensor,
    *weights: Tensor,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y = _row_norm(norms.LayerNorm, c, x, weights, axis, epsilon)
    if c.output_count == 1:
        return [y]
    statistics = norms.row_statistics(x, range(axis_of(x, axis), x.rank), epsilon)
    return [y, *(each.cast(element_type(stash_type)) for each in statistics)]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    c: Context,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return _row_norm(norms.RmsNorm, c, x, [scale], axis, epsilon)


@converts("LpNormalization")
def lp_norm(c: Context, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = x.widen()
    total = {1: abs(wide), 2: wide * wide}[p].sum([axis], keepdims=True)
    norm = total.sqrt() if p == 2 else total
    return select(norm.equals(0), 0, wide / norm).cast(x.dtype)


@converts("LRN")
def local_response_norm(
    c: Context, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide, along = x.widen(), [Axis(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2)]
    squares = windows(padded(moved(wide * wide, 1, x.rank - 1), along, 0), along).sum([-1])
    scale = (bias + alpha / size * moved(squares, x.rank - 1, 1)).apply(ew.Pow, beta)
    return (wide / scale).cast(x.dtype)
