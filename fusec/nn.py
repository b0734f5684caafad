"""What NumPy lacks. Inside `@fusec.jit` each function is an op; outside, it runs in NumPy."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.nn import activations, checks, norms
from fusec.dialects.nn import softmax as softmaxes
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.tracing.operands import as_axes, as_tensor, deliver
from fusec.frontends.tracing.trace import active_trace, dtype_of
from fusec.runtime.reference import Evaluator

__all__ = [
    *("relu", "relu_grad", "sigmoid", "silu", "softplus", "gelu", "erf"),
    *("softmax", "log_softmax", "logsumexp", "cross_entropy"),
    *("layer_norm", "rms_norm", "batch_norm", "batch_norm_grad", "float_status", "barrier"),
]


def _apply(op_class: type[GraphOp], *operands: Any, **params: Any) -> Any:
    results: list[Any]
    if (trace := active_trace()) is not None:
        tensors = [as_tensor(operand) for operand in operands]
        sizes = {size for tensor in tensors for size in tensor.shape}
        for left, right in itertools.combinations(sorted(sizes, key=str), 2):
            if not issubclass(op_class, checks.StatusOp):
                trace.shapes.unify(left, right)
        results = [
            deliver(x, None, operands) for x in trace.builder.results(op_class, *tensors, **params)
        ]
    else:
        arrays = [np.asarray(operand) for operand in operands]
        block = Block(arg_types=[tensor_type(Spec(x.shape, dtype_of(x.dtype))) for x in arrays])
        op = op_class.build(block.args, **params)
        evaluator = Evaluator(dict(zip(block.args, arrays, strict=True)))
        evaluator.run([op])
        values = (evaluator.values[result] for result in op.results)
        results = [
            (x.copy() if any(np.may_share_memory(x, a) for a in arrays) else x)[()] for x in values
        ]
    return results[0] if len(results) == 1 else tuple(results)


def barrier(x: Any) -> Any:
    """A copy of `x` that is stored in memory: nothing is fused across it."""
    return _apply(Barrier, x)


def relu(x: Any) -> Any:
    """`max(x, 0)`."""
    return _apply(activations.Relu, x)


def relu_grad(dy: Any, y: Any) -> Any:
    """`dy` where `y > 0`, else 0."""
    return _apply(activations.ReluGrad, dy, y)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _apply(activations.Sigmoid, x)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _apply(activations.Silu, x)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, without overflow."""
    return _apply(activations.Softplus, x)


def gelu(x: Any, approximate: str = "none") -> Any:
    """GELU, exactly or with `approximate="tanh"`."""
    return _apply(activations.Gelu, x, approximate=approximate)


def erf(x: Any) -> Any:
    """The error function."""
    return _apply(ew.Erf, x)


def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _apply(softmaxes.Softmax, x, axis=operator.index(axis))


def log_softmax(x: Any, axis: int = -1) -> Any:
    """The logarithm of the softmax."""
    return _apply(softmaxes.LogSoftmax, x, axis=operator.index(axis))


def logsumexp(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    return _apply(softmaxes.LogSumExp, x, axes=as_axes(axis, np.ndim(x)), keepdims=bool(keepdims))


def cross_entropy(logits: Any, labels: Any) -> Any:
    """The loss of each row, for integer labels. The classes are the last axis."""
    return _apply(softmaxes.CrossEntropy, logits, labels)


def layer_norm(
    x: Any, gamma: Any = None, beta: Any = None, eps: float = 1e-5, axis: int = -1
) -> Any:
    """Normalises over the axes from `axis` on, then scales by `gamma` and shifts by `beta`."""
    if gamma is None and beta is not None:
        gamma = np.ones_like(beta)
    weights = [weight for weight in (gamma, beta) if weight is not None]
    return _apply(norms.LayerNorm, x, *weights, epsilon=float(eps), axis=operator.index(axis))


def rms_norm(x: Any, gamma: Any = None, eps: float = 1e-5, axis: int = -1) -> Any:
    """Divides by the root mean square over the axes from `axis` on, then scales by `gamma`."""
    weights = [] if gamma is None else [gamma]
    return _apply(norms.RmsNorm, x, *weights, epsilon=float(eps), axis=operator.index(axis))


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
) -> Any:
    """Gives `(y, mean, inv_std, new_running_mean, new_running_var)`. Channels lie along `axis`."""
    return _apply(
        norms.BatchNorm,
        *(x, gamma, beta, running_mean, running_var),
        training=bool(training),
        momentum=float(momentum),
        epsilon=float(eps),
        axis=operator.index(axis),
    )


def batch_norm_grad(
    dy: Any, x: Any, gamma: Any, mean: Any, inv_std: Any, *, training: bool = True, axis: int = 1
) -> Any:
    """Gives `(dx, dgamma, dbeta)`, from the `mean` and `inv_std` that `batch_norm` gave."""
    operands = dy, x, gamma, mean, inv_std
    return _apply(
        norms.BatchNormGrad, *operands, training=bool(training), axis=operator.index(axis)
    )


def float_status(x: Any) -> Any:
    """float32 `[1]` if any element is NaN or infinite, else `[0]`."""
    return _apply(checks.FloatStatus, x)
