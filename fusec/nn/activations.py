"""Activations, and the masks that their gradients use."""

from typing import Any, cast

from fusec.api.ops import apply
from fusec.dialects.dtypes import Array
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.nn import activations, masks
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import is_traced
from fusec.frontends.numpy.ops import relate_sizes


def relu(x: Any) -> Array:
    """Returns `max(x, 0)`."""
    return apply(activations.Relu, x)


def relu_grad(dy: Any, y: Any) -> Array:
    """Returns `dy` where `y > 0`, else 0."""
    return apply(activations.ReluGrad, dy, y)


def sigmoid(x: Any) -> Array:
    """Returns `1 / (1 + exp(-x))`."""
    return apply(activations.Sigmoid, x)


def silu(x: Any) -> Array:
    """Returns `x * sigmoid(x)`."""
    return apply(activations.Silu, x)


def softplus(x: Any) -> Array:
    """Returns `log(1 + exp(x))`, without overflow."""
    return apply(activations.Softplus, x)


def gelu(x: Any, approximate: str = "none") -> Array:
    """Returns the GELU of x, exactly or with `approximate="tanh"`."""
    return apply(activations.Gelu, x, approximate=approximate)


def erf(x: Any) -> Array:
    """Returns the error function of x."""
    return apply(ew.Erf, x)


def relu_with_mask(x: Any) -> tuple[Array, Array]:
    """Returns `(relu(x), words)`. The uint32s have a bit for each element, set if it is above 0."""
    return apply(masks.ReluWithMask, x)


def relu_mask_grad(dy: Any, words: Any) -> Array:
    """Returns `dy` where the bit is set, else 0."""
    relate_sizes(lambda dy, words: (masks.words_for(dy).size, words.size), dy, words)
    return apply(masks.ReluMaskGrad, dy, words)


def _at_rate(op_class: type[masks.Dropping], rate: Any, *operands: Any) -> Any:
    """Applies a dropout op.

    A rate that may change from call to call is an operand, so that a new one compiles nothing.
    """
    if not is_traced(rate):
        return apply(op_class, *operands, rate=float(rate))
    if type(rate) is Number:
        masks.check_dropout_rate(cast(float, rate))
    return apply(op_class, *operands, rate)


def dropout(x: Any, rate: Any, seed: Any) -> tuple[Array, Array]:
    """Returns `(y, mask)`: `x / (1 - rate)` where the mask is true, else 0.

    The mask depends only on the integer `seed` and each element's position, so give each layer and
    each step a seed of its own. A mask that is not used is never stored.
    """
    return _at_rate(masks.Dropout, rate, x, seed)


def dropout_grad(dy: Any, rate: Any, mask_or_seed: Any) -> Array:
    """Returns dropout's gradient, from the mask that `dropout` gave or from its seed."""
    return _at_rate(masks.DropoutGrad, rate, dy, mask_or_seed)
