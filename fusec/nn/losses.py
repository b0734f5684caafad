"""Softmaxes and losses."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.api.ops import apply
from fusec.dialects.dtypes import Array
from fusec.dialects.nn import softmax as softmaxes
from fusec.frontends.numpy.operands import as_axes


def softmax(x: Any, axis: int = -1) -> Array:
    """Returns `exp(x)`, scaled to sum to 1 along `axis`."""
    return apply(softmaxes.Softmax, x, axis=operator.index(axis))


def log_softmax(x: Any, axis: int = -1) -> Array:
    """Returns the logarithm of the softmax."""
    return apply(softmaxes.LogSoftmax, x, axis=operator.index(axis))


def logsumexp(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """Returns `log(sum(exp(x)))`, without overflow."""
    return apply(softmaxes.LogSumExp, x, axes=as_axes(axis, np.ndim(x)), keepdims=bool(keepdims))


def cross_entropy(logits: Any, labels: Any) -> Array:
    """Returns the loss of each row.

    Classes are the last axis, and labels are integers or their weights.
    """
    return apply(softmaxes.CrossEntropy, logits, labels)


def cross_entropy_grad(dloss: Any, logits: Any, labels: Any) -> Array:
    """Returns the logits' gradient.

    `dloss` broadcasts to the rows: for a mean it is 1 / their count.
    """
    return apply(softmaxes.CrossEntropyGrad, dloss, logits, labels)
