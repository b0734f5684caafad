"""Recurrent layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import moved, narrowed, picked, stacked, swapped
from fusec.dialects.nn.activations import Relu, Sigmoid, Softplus
from fusec.dialects.nn.recurrent import (
    Cell,
    Direction,
    Function,
    gru_cell,
    lstm_cell,
    rnn_cell,
    step,
)
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops import control, elementwise
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.registry import converts


def _affine(c: Context, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


def _scaled_tanh(c: Context, x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * (beta * x).apply(ew.Tanh)


_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (lambda c, x: x.apply(Relu), 0),
    "tanh": (lambda c, x: x.apply(ew.Tanh), 0),
    "sigmoid": (lambda c, x: x.apply(Sigmoid), 0),
    "softplus": (lambda c, x: x.apply(Softplus), 0),
    "softsign": (elementwise.softsign, 0),
    "elu": (elementwise.elu, 1),
    "leakyrelu": (elementwise.leaky_relu, 1),
    "thresholdedrelu": (elementwise.thresholded_relu, 1),
    "hardsigmoid": (elementwise.hard_sigmoid, 2),
    "affine": (_affine, 2),
    "scaledtanh": (_scaled_tanh, 2),
}
"""Each activation's converter, and how many of alpha and beta it takes."""


def _activation(c: Context, name: str, numbers: dict[str, Iterator[float]]) -> Function:
    function, count = _ACTIVATIONS[name.lower()]
    given = {key: next(numbers[key], None) for key in ("alpha", "beta")[:count]}
    return partial(function, c, **{key: n for key, n in given.items() if n is not None})


def _layer(
    c: Context,
    cell: Cell,
    usual: Sequence[str],
    operands: Sequence[Tensor | None],
    state_count: int = 1,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    rounded: Function = lambda x: x,
) -> list[Tensor]:
    x, weights, recurrences, biases, lengths, *initial = (*operands, *[None] * 7)[: 5 + state_count]
    peepholes = operands[7] if len(operands) > 7 else None
    if x is None or weights is None or recurrences is None:
        raise FusecError("needs X, W and R")
    x, width = moved(x, 1, 0) if layout else x, weights.shape[1]
    size = recurrences.shape[2]
    orders = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    numbers = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(c, name, numbers) for name in activations or [*usual] * 2]
    zeros = c.builder.fill(0, x.dtype.working, (x.shape[1], size))

    if lengths is not None:
        is_invalid = (lengths < 0) | (lengths.cast(I64) > x.shape[0])
        is_invalid.apply(Check, message="a sequence's length is negative, or more than X has steps")

    passes: list[list[Tensor]] = []
    for number, is_reversed in enumerate(orders[direction]):
        bias = (
            picked(biases.widen(), 0, number) if biases else zeros.like(0).broadcast_to([2 * width])
        )
        own = Direction(
            c.sizes,
            picked(recurrences.widen(), 0, number),
            narrowed(bias, 0, width, width),
            functions[number * len(usual) :],
            clip,
            rounded,
            peepholes and picked(peepholes.widen(), 0, number),
        )
        gates = matmul(c, rounded(x.widen()), swapped(picked(weights.widen(), 0, number)))
        gates = gates + narrowed(bias, 0, 0, width)
        states = [picked(s.widen(), layout, number) if s else zeros for s in initial]
        c.sizes.align(zeros.shape, *(each.shape for each in states))
        states = [each.broadcast_to(zeros.shape) for each in states]
        scanned = [gates]
        if lengths is not None:
            c.sizes.align(zeros.shape[:1], lengths.shape)
            scanned.append(c.iota(x.shape[0], lengths.dtype).along(0, 3) < lengths.along(1, 3))
        scanned = [control.ordered(each, is_reversed) for each in scanned]
        *states, outputs = control.scanned(
            c, partial(step, cell, own, state_count), states, scanned
        )
        if lengths is not None:  # As in onnxruntime, an empty sequence ends in states of 0.
            states = [select(lengths.along(0, 2) > 0, each, 0) for each in states]
        passes.append([moved(control.ordered(outputs, is_reversed), 0, layout), *states])
    every, *last = zip(*passes, strict=True)
    results = stacked(every, 1 + layout), *(stacked(parts, layout) for parts in last)
    return [result.cast(x.dtype) for result in results]


@converts("RNN")
def rnn(c: Context, *operands: Tensor | None, **attributes: Any) -> list[Tensor]:
    return _layer(c, rnn_cell, ["tanh"], operands, **attributes)


@converts("GRU")
def gru(
    c: Context, *operands: Tensor | None, linear_before_reset: int = 0, **attributes: Any
) -> list[Tensor]:
    cell = partial(gru_cell, resets_after_product=bool(linear_before_reset))
    return _layer(c, cell, ["sigmoid", "tanh"], operands, **attributes)


@converts("LSTM")
def lstm(
    c: Context, *operands: Tensor | None, input_forget: int = 0, **attributes: Any
) -> list[Tensor]:
    cell = partial(lstm_cell, couples_gates=bool(input_forget))
    return _layer(c, cell, ["sigmoid", "tanh", "tanh"], operands, 2, **attributes)
