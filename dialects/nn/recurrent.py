"""The cells of recurrent layers. Gates lie side by side, in the order that each cell states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import narrowed, swapped
from fusec.dialects.graph.products import matmul
from fusec.dialects.solver import Solver

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Direction:
    """The weights of one pass over the sequence."""

    sizes: Solver
    recurrence: Tensor
    bias: Tensor
    """The bias that is added to the product with `recurrence`."""
    functions: Sequence[Function]
    clip: float | None
    rounded: Function
    """The function, such as quantisation, that is applied to an input or state before a product."""
    peepholes: Tensor | None
    """An LSTM's weights on its memory, for the input, output and forget gates."""

    def gate(self, x: Tensor, number: int, axis: int = 1) -> Tensor:
        size = self.recurrence.shape[1]
        return narrowed(x, axis, number * size, size)

    def recurred(self, hidden: Tensor, first: int, count: int) -> Tensor:
        """Returns what the hidden state adds to `count` gates, starting from `first`."""
        size = self.recurrence.shape[1]
        weights, bias = (
            narrowed(x, 0, first * size, count * size) for x in (self.recurrence, self.bias)
        )
        return matmul(self.rounded(hidden), swapped(weights), self.sizes) + bias

    def activated(self, number: int, x: Tensor) -> Tensor:
        x = x if self.clip is None else clipped(x, -self.clip, self.clip)
        return self.functions[number](x)


Cell = Callable[[Direction, Tensor, Sequence[Tensor]], list[Tensor]]
"""A function from the input's part of the gates and the states to new states, hidden first."""


def rnn_cell(d: Direction, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    return [d.activated(0, gates + d.recurred(states[0], 0, 1))]


def gru_cell(
    d: Direction, gates: Tensor, states: Sequence[Tensor], resets_after_product: bool
) -> list[Tensor]:
    """Returns a GRU's next state. Its gates are update, reset and candidate."""
    (hidden,) = states
    recurred = d.recurred(hidden, 0, 3 if resets_after_product else 2)
    update, reset = (d.activated(0, d.gate(gates, n) + d.gate(recurred, n)) for n in (0, 1))
    past = reset * d.gate(recurred, 2) if resets_after_product else d.recurred(reset * hidden, 2, 1)
    return [(1 - update) * d.activated(1, d.gate(gates, 2) + past) + update * hidden]


def lstm_cell(
    d: Direction, gates: Tensor, states: Sequence[Tensor], couples_gates: bool
) -> list[Tensor]:
    """Returns an LSTM's next states. Its gates are input, output, forget and candidate.

    With `couples_gates`, it forgets as much as it admits.
    """
    hidden, memory = states
    gates = gates + d.recurred(hidden, 0, 4)

    def opening(number: int, seen: Tensor) -> Tensor:
        total = d.gate(gates, number)
        if d.peepholes is not None:
            total = total + d.gate(d.peepholes, number, 0) * seen
        return d.activated(0, total)

    admitted = opening(0, memory)
    kept = 1 - admitted if couples_gates else opening(2, memory)
    memory = kept * memory + admitted * d.activated(1, d.gate(gates, 3))
    return [opening(1, memory) * d.functions[2](memory), memory]


def step(cell: Cell, d: Direction, state_count: int, *given: Tensor) -> list[Tensor]:
    """Returns the next states and the output, given the states, the gates and perhaps a mask.

    Where the mask is false the sequence has ended, so the states stay and the output is 0.
    """
    states, (gates, *is_live) = given[:state_count], given[state_count:]
    new = cell(d, gates, states)
    if not is_live:
        return [*new, new[0]]
    kept = (select(is_live[0], *pair) for pair in zip(new, states, strict=True))
    return [*kept, select(is_live[0], new[0], 0)]
