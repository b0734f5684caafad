"""Optimiser steps over lists of tensors, which they update in place.

Each takes `gradient_scale`, by which every gradient is first multiplied in its weight's precision,
and `skip`, a boolean that leaves everything as it is. Coefficients may be numbers or arrays of rank
0. Inside `@fusec.jit` neither kind causes a new compile when it changes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusec.api.ops import apply, as_operand
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.nn import optimizers
from fusec.frontends.numpy.trace import dtype_of

Arrays = Sequence[Any]


def _parameters(weights: Arrays, gradients: Arrays, scale: Any, *states: Arrays) -> Iterator[Any]:
    """Yields each weight with its gradient, scaled and widened, and its state."""
    lengths = [len(each) for each in (weights, gradients, *states)]
    if len(set(lengths)) > 1:
        raise FusecError(f"the lists of weights, gradients and state have the lengths {lengths}")
    for weight, gradient, *state in zip(weights, gradients, *states, strict=True):
        wide = gradient.astype(dtype_of(weight.dtype).working.numpy, copy=False)
        yield weight, wide if scale is None else _times(scale, wide), *state


def _times(coefficient: Any, x: Any) -> Any:
    """Returns the product in x's precision, even if the coefficient is a float64 array."""
    return np.multiply(coefficient, x, dtype=dtype_of(x.dtype).working.numpy, casting="unsafe")


def _store(arrays: Arrays, values: Arrays, skip: Any) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[...] = value if skip is None else np.where(skip, array, value)


def momentum_step(
    weights: Arrays,
    gradients: Arrays,
    velocities: Arrays,
    rate: Any,
    momentum: Any = 0.9,
    *,
    nesterov: bool = False,
    weight_decay: Any = None,
    gradient_scale: Any = None,
    skip: Any = None,
) -> None:
    """Takes a step of SGD with momentum.

    `weight_decay` times the weight is added to the gradient.
    """
    for weight, gradient, velocity in _parameters(weights, gradients, gradient_scale, velocities):
        if weight_decay is not None:
            gradient = gradient + _times(weight_decay, weight)
        operands = weight, gradient, velocity, rate, momentum
        _store(
            [weight, velocity], apply(optimizers.Momentum, *operands, nesterov=bool(nesterov)), skip
        )


def lars_step(
    weights: Arrays,
    gradients: Arrays,
    velocities: Arrays,
    rate: Any,
    momentum: Any = 0.9,
    *,
    trust: Any = 1e-3,
    eps: Any = 1e-5,
    nesterov: bool = False,
    weight_decay: Any = 0.0,
    gradient_scale: Any = None,
    skip: Any = None,
) -> None:
    """Takes a step of LARS: momentum, on gradients scaled to `trust` times their weights' norm."""
    adapted = [
        apply(optimizers.LarsGradient, weight, gradient, weight_decay, trust, eps)
        for weight, gradient in _parameters(weights, gradients, gradient_scale)
    ]
    momentum_step(weights, adapted, velocities, rate, momentum, nesterov=nesterov, skip=skip)


def _adaptive_step(
    op_class: type[GraphOp], is_decoupled: bool, default_decay: Any, summary: str
) -> Callable[..., None]:
    def step(
        weights: Arrays,
        gradients: Arrays,
        first_moments: Arrays,
        second_moments: Arrays,
        step: Any,
        rate: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: Any = 1e-8,
        *,
        weight_decay: Any = default_decay,
        gradient_scale: Any = None,
        skip: Any = None,
    ) -> None:
        states = first_moments, second_moments
        decay = [weight_decay] * (is_decoupled and weight_decay is not None)
        coefficients = [*map(as_operand, (step, rate, *betas, eps, *decay))]
        for weight, gradient, m, v in _parameters(weights, gradients, gradient_scale, *states):
            if weight_decay is not None and not is_decoupled:
                gradient = gradient + _times(weight_decay, weight)
            _store([weight, m, v], apply(op_class, weight, gradient, m, v, *coefficients), skip)

    step.__doc__ = f"{summary} `step` counts from 1."
    return step


adam_step = _adaptive_step(
    optimizers.Adam, False, None, "Takes a step of Adam. Any decay is added to the gradient."
)
adamw_step = _adaptive_step(
    optimizers.Adam, True, 0.01, "Takes a step of Adam with decoupled weight decay."
)
lamb_step = _adaptive_step(
    optimizers.Lamb, True, 0.01, "Takes a step of LAMB: AdamW, scaled to each weight's norm."
)


def square_sum(arrays: Arrays) -> Any:
    """Returns the sum of the squares of all the arrays' elements, in float32 or wider."""
    return apply(optimizers.SquareSum, *arrays)


def global_norm(arrays: Arrays) -> Any:
    """Returns the Euclidean norm of all the arrays' elements.

    It is not finite if any of those is not.
    """
    return np.sqrt(square_sum(arrays))


def clip_factor(norm: Any, limit: Any) -> Any:
    """Returns the factor that scales arrays of this norm to a norm of at most `limit`."""
    return apply(optimizers.ClipFactor, norm, limit)


def clip_by_global_norm(arrays: Arrays, limit: Any) -> tuple[list[Any], Any]:
    """Returns the arrays scaled to a global norm of at most `limit`, and their norm before."""
    norm = global_norm(arrays)
    factor = clip_factor(norm, limit)
    return [_times(factor, x).astype(x.dtype, copy=False) for x in arrays], norm


def update_loss_scale(
    scale: Any, good_steps: Any, overflowed: Any, factor: Any = 2.0, interval: Any = 2000
) -> None:
    """Divides the scale after an overflow, and multiplies it after `interval` steps without one.

    `scale` and `good_steps` are arrays of rank 0, and are updated in place.
    """
    streak = np.where(overflowed, 0, good_steps + 1)
    grown = np.where((streak >= interval) & np.isfinite(scale * factor), scale * factor, scale)
    scale[...] = np.where(overflowed, scale / factor, grown)
    good_steps[...] = np.where(streak >= interval, 0, streak)
