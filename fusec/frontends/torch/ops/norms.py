"""Norms and their gradients."""

from collections.abc import Sequence
from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Indices
from fusec.dialects.nn.channels import BatchNorm, BatchNormGrad
from fusec.dialects.nn.norms import (
    GroupNorm,
    GroupNormGrad,
    LayerNorm,
    LayerNormGrad,
    inverse_root,
    row_statistics,
)
from fusec.frontends.torch.nodes import aten
from fusec.frontends.torch.ops.registry import Site, converts


def _or_filled(x: Tensor, shape: Indices, given: Tensor | None, value: float) -> Tensor:
    dtype = x.dtype.working
    return x.builder.fill(value, dtype, shape) if given is None else given.cast(dtype)


def _channels(x: Tensor, given: Sequence[Tensor | None], values: Sequence[float]) -> list[Tensor]:
    return [_or_filled(x, x.shape[1:2], *pair) for pair in zip(given, values, strict=True)]


def _batch_norm(
    x: Tensor, vectors: Sequence[Tensor | None], training: bool, momentum: float, epsilon: float
) -> list[Tensor]:
    operands = _channels(x, vectors, (1, 0, 0, 1))
    params: dict[str, Any] = {"training": bool(training), "momentum": momentum, "epsilon": epsilon}
    return x.builder.results(BatchNorm, x, *operands, **params)


@converts("_native_batch_norm_legit_functional")
def batch_norm(site: Site, x: Tensor, *rest: Any) -> Sequence[Tensor | None]:
    y, mean, inv_std, *running = _batch_norm(x, rest[:4], *rest[4:])
    return [y, *((mean, inv_std) if rest[4] else (None, None)), *running]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(site: Site, x: Tensor, gamma: Any, beta: Any, *rest: Any) -> list[Tensor]:
    return _batch_norm(x, (gamma, beta, None, None), *rest)[:3]


@converts("_native_batch_norm_legit_no_training")
def batch_norm_frozen(site: Site, x: Tensor, *rest: Any) -> list[Tensor | None]:
    return [_batch_norm(x, rest[:4], False, *rest[4:])[0], None, None]


@converts("native_batch_norm_backward")
def batch_norm_backward(site: Site, dy: Tensor, x: Tensor, gamma: Any, *rest: Any) -> list[Tensor]:
    running_mean, running_var, mean, inv_std, training, epsilon, _ = rest
    if not training:
        mean, inv_std = running_mean, inverse_root(running_var.widen(), epsilon)
    vectors = _channels(x, (gamma, mean, inv_std), (1, 0, 1))
    return site.builder.results(BatchNormGrad, dy, x, *vectors, training=bool(training))


def _weights(x: Tensor, shape: Indices, gamma: Tensor | None, beta: Tensor | None) -> list[Tensor]:
    """Returns gamma and beta.

    torch adds a zero in place of a missing beta, which turns -0 into +0.
    """
    return [_or_filled(x, shape, gamma, 1), _or_filled(x, shape, beta, 0)]


@converts("native_layer_norm")
def layer_norm(
    site: Site, x: Tensor, shape: Indices, gamma: Any, beta: Any, epsilon: float
) -> list[Tensor]:
    axis = x.rank - len(shape)
    y = x.apply(LayerNorm, *_weights(x, x.shape[axis:], gamma, beta), axis=axis, epsilon=epsilon)
    return [y, *row_statistics(x, range(axis, x.rank), epsilon)]


@converts("native_layer_norm_backward")
def layer_norm_backward(
    site: Site, dy: Tensor, x: Tensor, shape: Indices, mean: Tensor, inv_std: Tensor, *rest: Any
) -> list[Tensor]:
    axis = x.rank - len(shape)
    operands = dy.widen(), x.widen(), _or_filled(x, x.shape[axis:], rest[0], 1), mean, inv_std
    return site.builder.results(LayerNormGrad, *operands, axis=axis)


def group_norm_of_any_strides(x: Any, *rest: Any) -> Any:
    return aten.native_group_norm(x.contiguous(), *rest)


def group_norm_backward_of_any_strides(dy: Any, x: Any, *rest: Any) -> Any:
    return aten.native_group_norm_backward(dy.contiguous(), x.contiguous(), *rest)


@converts("native_group_norm", group_norm_of_any_strides)
def group_norm(site: Site, x: Tensor, gamma: Any, beta: Any, *rest: Any) -> list[Tensor]:
    groups, epsilon = rest[-2:]
    weights = [] if gamma is None and beta is None else _weights(x, x.shape[1:2], gamma, beta)
    y = x.apply(GroupNorm, *weights, groups=groups, epsilon=epsilon)
    batch, channels, *space = x.shape
    grouped = x.widen().reshape((batch, groups, channels // groups, *space))
    statistics = row_statistics(grouped, range(2, grouped.rank), epsilon)
    return [y, *(each.reshape((batch, groups)) for each in statistics)]


@converts("native_group_norm_backward", group_norm_backward_of_any_strides)
def group_norm_backward(
    site: Site, dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, gamma: Any, *rest: Any
) -> list[Tensor]:
    groups = rest[-2]
    saved = (each.reshape((x.shape[0], groups, *[1] * (x.rank - 1))) for each in (mean, inv_std))
    operands = dy.widen(), x.widen(), _or_filled(x, x.shape[1:2], gamma, 1), *saved
    return site.builder.results(GroupNormGrad, *operands, groups=groups)
