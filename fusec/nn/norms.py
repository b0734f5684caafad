"""Norms and biases, with their gradients."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.api.ops import apply
from fusec.dialects.dtypes import Array
from fusec.dialects.nn import channels, norms
from fusec.frontends.numpy.ops import fix_length


def _weights(gamma: Any, beta: Any) -> list[Any]:
    if gamma is None and beta is not None:
        gamma = np.ones_like(beta)
    return [weight for weight in (gamma, beta) if weight is not None]


def layer_norm(
    x: Any, gamma: Any = None, beta: Any = None, eps: float = 1e-5, axis: int = -1
) -> Array:
    """Normalises over the axes from `axis` on, then scales by `gamma` and shifts by `beta`."""
    weights = _weights(gamma, beta)
    return apply(norms.LayerNorm, x, *weights, epsilon=float(eps), axis=operator.index(axis))


def rms_norm(x: Any, gamma: Any = None, eps: float = 1e-5, axis: int = -1) -> Array:
    """Divides by the root mean square over the axes from `axis` on, then scales by `gamma`."""
    weights = _weights(gamma, None)
    return apply(norms.RmsNorm, x, *weights, epsilon=float(eps), axis=operator.index(axis))


def batch_norm(
    x: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    *,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    axis: int = 1,
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns `(y, mean, inv_std, new_running_mean, new_running_var)`.

    Channels lie along `axis`.
    """
    return apply(
        channels.BatchNorm,
        *(x, gamma, beta, running_mean, running_var),
        training=bool(training),
        momentum=float(momentum),
        epsilon=float(eps),
        axis=operator.index(axis),
    )


def batch_norm_grad(
    dy: Any, x: Any, gamma: Any, mean: Any, inv_std: Any, *, training: bool = True, axis: int = 1
) -> tuple[Array, Array, Array]:
    """Returns `(dx, dgamma, dbeta)`, from the `mean` and `inv_std` that `batch_norm` gave."""
    operands = dy, x, gamma, mean, inv_std
    return apply(
        channels.BatchNormGrad, *operands, training=bool(training), axis=operator.index(axis)
    )


def layer_norm_grad(
    dy: Any, x: Any, gamma: Any, eps: float = 1e-5, axis: int = -1
) -> tuple[Array, Array, Array]:
    """Returns `(dx, dgamma, dbeta)`."""
    return apply(norms.LayerNormGrad, dy, x, gamma, epsilon=float(eps), axis=operator.index(axis))


def rms_norm_grad(
    dy: Any, x: Any, gamma: Any, eps: float = 1e-5, axis: int = -1
) -> tuple[Array, Array]:
    """Returns `(dx, dgamma)`."""
    return apply(norms.RmsNormGrad, dy, x, gamma, epsilon=float(eps), axis=operator.index(axis))


def group_norm(
    x: Any, groups: int, gamma: Any = None, beta: Any = None, eps: float = 1e-5, axis: int = 1
) -> Array:
    """Normalises each sample's groups of channels, which lie along `axis`."""
    params = {"groups": operator.index(groups), "epsilon": float(eps), "axis": operator.index(axis)}
    fix_length(x, axis)
    return apply(norms.GroupNorm, x, *_weights(gamma, beta), **params)


def group_norm_grad(
    dy: Any, x: Any, groups: int, gamma: Any, eps: float = 1e-5, axis: int = 1
) -> tuple[Array, Array, Array]:
    """Returns `(dx, dgamma, dbeta)`."""
    params = {"groups": operator.index(groups), "epsilon": float(eps), "axis": operator.index(axis)}
    fix_length(x, axis)
    return apply(norms.GroupNormGrad, dy, x, gamma, **params)


def batch_norm_reduce(x: Any, axis: int = 1) -> tuple[Array, Array, Array]:
    """Returns `(mean, variance, count)`: the first stage of `batch_norm` in training."""
    return apply(channels.BatchNormReduce, x, axis=operator.index(axis))


def combine_moments(means: Any, variances: Any, counts: Any) -> tuple[Array, Array, Array]:
    """Returns all workers' joint `(mean, variance, count)`, from theirs stacked along axis 0."""
    return apply(channels.CombineMoments, means, variances, counts)


def batch_norm_update(
    x: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    moments: Sequence[Any],
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    axis: int = 1,
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns what `batch_norm` does, given the first stage's results as `moments`."""
    params = {"momentum": float(momentum), "epsilon": float(eps), "axis": operator.index(axis)}
    operands = x, gamma, beta, running_mean, running_var, *moments
    return apply(channels.BatchNormUpdate, *operands, **params)


def batch_norm_grad_reduce(
    dy: Any, x: Any, mean: Any, inv_std: Any, axis: int = 1
) -> tuple[Array, Array, Array]:
    """Returns `(dgamma, dbeta, count)`: the first stage of the gradient, which workers add up."""
    return apply(channels.BatchNormGradReduce, dy, x, mean, inv_std, axis=operator.index(axis))


def batch_norm_grad_update(
    dy: Any, x: Any, gamma: Any, mean: Any, inv_std: Any, totals: Sequence[Any], axis: int = 1
) -> Array:
    """Returns dx: the second stage of the gradient, given the first's results as `totals`."""
    operands = dy, x, gamma, mean, inv_std, *totals
    return apply(channels.BatchNormGradUpdate, *operands, axis=operator.index(axis))


def bias_add(x: Any, bias: Any, axis: int = -1) -> Array:
    """Returns `x` plus a bias for each position along `axis`."""
    return apply(channels.BiasAdd, x, bias, axis=operator.index(axis))


def bias_add_grad(dy: Any, axis: int = -1) -> Array:
    """Returns the bias's gradient."""
    return apply(channels.BiasAddGrad, dy, axis=operator.index(axis))
