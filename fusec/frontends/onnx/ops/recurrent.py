"""Recurrent layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import moved, narrowed, picked, stacked, swapped
from fusec.dialects.nn.activations import Relu, Sigmoid, Softplus
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops import control, elementwise
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.registry import converts

Function = Callable[[Tensor], Tensor]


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


@dataclass(frozen=True)
class _Direction:
    """The weights of one pass over the sequence."""

    c: Context
    number: int
    recurrence: Tensor
    bias: Tensor
    """The bias that is added to the product with `recurrence`."""
    functions: Sequence[Function]
    clip: float | None
    rounded: Function
    """The function, such as quantisation, that is applied to an input or state before a product."""

    def gate(self, x: Tensor, number: int, axis: int = 1) -> Tensor:
        size = self.recurrence.shape[1]
        return narrowed(x, axis, number * size, size)

    def recurred(self, hidden: Tensor, first: int, count: int) -> Tensor:
        """Returns what the hidden state adds to `count` gates, starting from `first`."""
        size = self.recurrence.shape[1]
        weights, bias = (
            narrowed(x, 0, first * size, count * size) for x in (self.recurrence, self.bias)
        )
        return matmul(self.c, self.rounded(hidden), swapped(weights)) + bias

    def activated(self, number: int, x: Tensor) -> Tensor:
        x = x if self.clip is None else elementwise.clipped(x, -self.clip, self.clip)
        return self.functions[number](x)


Cell = Callable[[_Direction, Tensor, Sequence[Tensor]], list[Tensor]]
"""A function from the input's part of the gates and the states to new states, hidden first."""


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
    if x is None or weights is None or recurrences is None:
        raise FusecError("needs X, W and R")
    x, width = moved(x, 1, 0) if layout else x, weights.shape[1]
    size = recurrences.shape[2]
    orders = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    numbers = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(c, name, numbers) for name in activations or [*usual] * 2]
    zeros = c.builder.fill(0, x.dtype.working, (x.shape[1], size))

    def step(own: _Direction, *given: Tensor) -> list[Tensor]:
        states, (gates, *is_live) = given[:state_count], given[state_count:]
        new = cell(own, gates, states)
        if not is_live:
            return [*new, new[0]]
        kept = (select(is_live[0], *pair) for pair in zip(new, states, strict=True))
        return [*kept, select(is_live[0], new[0], 0)]

    passes: list[list[Tensor]] = []
    for number, is_reversed in enumerate(orders[direction]):
        bias = (
            picked(biases.widen(), 0, number) if biases else zeros.like(0).broadcast_to([2 * width])
        )
        own = _Direction(
            c,
            number,
            picked(recurrences.widen(), 0, number),
            narrowed(bias, 0, width, width),
            functions[number * len(usual) :],
            clip,
            rounded,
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
        *states, outputs = control.scanned(c, partial(step, own), states, scanned)
        passes.append([moved(control.ordered(outputs, is_reversed), 0, layout), *states])
    every, *last = zip(*passes, strict=True)
    results = stacked(every, 1 + layout), *(stacked(parts, layout) for parts in last)
    return [result.cast(x.dtype) for result in results]


@converts("RNN")
def rnn(c: Context, *operands: Tensor | None, **attributes: Any) -> list[Tensor]:
    def cell(d: _Direction, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [d.activated(0, gates + d.recurred(states[0], 0, 1))]

    return _layer(c, cell, ["tanh"], operands, **attributes)


@converts("GRU")
def gru(
    c: Context, *operands: Tensor | None, linear_before_reset: int = 0, **attributes: Any
) -> list[Tensor]:
    def cell(d: _Direction, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden,) = states
        recurred = d.recurred(hidden, 0, 3 if linear_before_reset else 2)
        update, reset = (d.activated(0, d.gate(gates, n) + d.gate(recurred, n)) for n in (0, 1))
        past = (
            reset * d.gate(recurred, 2) if linear_before_reset else d.recurred(reset * hidden, 2, 1)
        )
        return [(1 - update) * d.activated(1, d.gate(gates, 2) + past) + update * hidden]

    return _layer(c, cell, ["sigmoid", "tanh"], operands, **attributes)


@converts("LSTM")
def lstm(
    c: Context, *operands: Tensor | None, input_forget: int = 0, **attributes: Any
) -> list[Tensor]:
    peepholes = operands[7] if len(operands) > 7 else None

    def cell(d: _Direction, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        hidden, memory = states
        gates = gates + d.recurred(hidden, 0, 4)

        def opening(number: int, seen: Tensor) -> Tensor:
            total = d.gate(gates, number)
            if peepholes is not None:
                total = total + d.gate(picked(peepholes.widen(), 0, d.number), number, 0) * seen
            return d.activated(0, total)

        admitted = opening(0, memory)
        kept = 1 - admitted if input_forget else opening(2, memory)
        memory = kept * memory + admitted * d.activated(1, d.gate(gates, 3))
        return [opening(1, memory) * d.functions[2](memory), memory]

    return _layer(c, cell, ["sigmoid", "tanh", "tanh"], operands, 2, **attributes)
