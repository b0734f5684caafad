"""Traces `nn.LSTM`, `nn.GRU` and `nn.RNN` as scans, where torch would unroll them or call oneDNN.

Only the product with the hidden state is inside the loop, in either pass. The input's product and
the gradients of the weights are each one product over all the steps. With 16-bit weights, the
states and gates are still in float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Sequence[Tensor]


class Cell(NamedTuple):
    """The pointwise part of a step. Its states are the hidden one and then any other."""

    forward: Callable[..., Tensors]
    """A function from the gates and the states to new states."""
    backward: Callable[..., Tensors]
    """A function from the new states' gradients and those arguments to the arguments' gradients.

    The hidden state's leaves out what reaches it through the product.
    """
    is_summed: bool = True
    """If false, the gates are given as two tensors: the input's part and the hidden state's."""


def _lstm_gates(gates: Tensor) -> Tensors:
    admit, keep, candidate, emit = gates.chunk(4, 1)
    return admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()


def _lstm(gates: Tensor, hidden: Tensor, memory: Tensor) -> Tensors:
    admit, keep, candidate, emit = _lstm_gates(gates)
    memory = keep * memory + admit * candidate
    return emit * memory.tanh(), memory


def _lstm_backward(slopes: Tensors, gates: Tensor, hidden: Tensor, memory: Tensor) -> Tensors:
    admit, keep, candidate, emit = _lstm_gates(gates)
    shown = (keep * memory + admit * candidate).tanh()
    dmemory = slopes[1] + slopes[0] * emit * (1 - shown * shown)
    pieces = [
        dmemory * candidate * (1 - admit) * admit,
        dmemory * memory * (1 - keep) * keep,
        dmemory * admit * (1 - candidate * candidate),
        slopes[0] * shown * (1 - emit) * emit,
    ]
    return torch.cat(pieces, 1), torch.zeros_like(hidden), dmemory * keep


def _gru_gates(given: Tensor, recurred: Tensor) -> Tensors:
    new, old = given.chunk(3, 1), recurred.chunk(3, 1)
    reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    return reset, update, (new[2] + reset * old[2]).tanh()


def _gru(given: Tensor, recurred: Tensor, hidden: Tensor) -> Tensors:
    _, update, candidate = _gru_gates(given, recurred)
    return [(hidden - candidate) * update + candidate]


def _gru_backward(slopes: Tensors, given: Tensor, recurred: Tensor, hidden: Tensor) -> Tensors:
    (slope,), (reset, update, candidate) = slopes, _gru_gates(given, recurred)
    dcandidate = (slope - slope * update) * (1 - candidate * candidate)
    dreset = dcandidate * recurred.chunk(3, 1)[2] * (1 - reset) * reset
    dupdate = slope * (hidden - candidate) * (1 - update) * update
    dgiven, drecurred = (
        torch.cat([dreset, dupdate, x], 1) for x in (dcandidate, dcandidate * reset)
    )
    return dgiven, drecurred, slope * update


def _plain(function: Callable[[Tensor], Tensor], derivative: Callable[..., Tensor]) -> Cell:
    def backward(slopes: Tensors, gates: Tensor, hidden: Tensor) -> Tensors:
        return derivative(slopes[0], function(gates)), torch.zeros_like(hidden)

    return Cell(lambda gates, hidden: [function(gates)], backward)


_CELLS: dict[Any, Cell] = {
    torch.lstm: Cell(_lstm, _lstm_backward),
    torch.gru: Cell(_gru, _gru_backward, is_summed=False),
    torch.rnn_tanh: _plain(torch.tanh, lambda dy, y: dy * (1 - y * y)),
    torch.rnn_relu: _plain(torch.relu, lambda dy, y: torch.where(y <= 0, 0, dy)),
}


def _scan(step: Callable[..., Tensors], states: Tensors, rows: Tensors, *closed: Tensor) -> Any:
    def body(*arguments: Tensor) -> Tensors:  # torch lets no two of a body's tensors share memory.
        return [x.clone(memory_format=torch.contiguous_format) for x in step(*arguments)]

    initial = [x.clone(memory_format=torch.contiguous_format) for x in states]
    return torch.ops.higher_order.scan(body, initial, list(rows), closed)


class _Recurrence(torch.autograd.Function):
    """Gives the hidden state after each step, and then the last states."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, trains: bool, *operands: Tensor) -> tuple[Tensor, ...]:
        given, weight, bias, *states = operands

        def step(*arguments: Tensor) -> Tensors:
            *old, row, weight, bias = arguments
            recurred = torch.addmm(bias, old[0].to(weight.dtype), weight.t()).to(row.dtype)
            gates = [row + recurred] if cell.is_summed else [row, recurred]
            new = cell.forward(*gates, *old)
            return [*new, new[0], *([gates[-1], *old] if trains else [])]

        results, count = _scan(step, states, [given], weight, bias), len(states)
        ctx.cell, ctx.count = cell, count
        ctx.save_for_backward(weight, *([] if cell.is_summed else [given]), *results[count + 1 :])
        return results[count], *results[:count]

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *dlast: Tensor) -> Any:
        (weight, *saved), count = ctx.saved_tensors, ctx.count

        def step(*arguments: Tensor) -> Tensors:
            (dhidden, *dother), (drow, *inputs, weight) = arguments[:count], arguments[count:]
            slopes = ctx.cell.backward([dhidden + drow, *dother], *inputs)
            dgates, (dhidden, *dother) = slopes[:-count], slopes[-count:]
            return [dhidden + dgates[-1].to(weight.dtype) @ weight, *dother, *dgates]

        results = _scan(step, dlast, [x.flip(0) for x in (dy, *saved)], weight)
        dgates = [x.flip(0) for x in results[count:]]
        drecurred, hidden = (x.flatten(0, 1).to(weight.dtype) for x in (dgates[-1], saved[-count]))
        dweight = drecurred.t() @ hidden
        return None, None, dgates[0], dweight, dgates[-1].sum([0, 1]), *results[:count]


def _direction(cell: Cell, x: Tensor, weights: Tensors, states: Tensors) -> Any:
    on_input, on_hidden, *biases = weights
    given, wide = F.linear(x, on_input, *biases[:1]), torch.promote_types(x.dtype, torch.float32)
    bias = biases[1] if biases else x.new_zeros(len(on_hidden))
    operands = (
        given.to(wide),
        on_hidden.to(given.dtype),
        bias.to(given.dtype),
        *(state.to(wide) for state in states),
    )
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    return _Recurrence.apply(cell, trains, *operands)


def _suits(x: Tensor, initial: Any) -> bool:
    """Returns whether the sequence is not packed, and its layers have no projections."""
    states = [initial] if isinstance(initial, Tensor) else initial
    is_alike = states[0].dtype is x.dtype or (_is_cast(x) and _is_cast(states[0]))
    return bool(is_alike and states[0].shape == states[-1].shape)


def _is_cast(x: Tensor) -> bool:
    is_narrow = x.is_floating_point() and x.dtype is not torch.float64
    return is_narrow and torch.is_autocast_enabled("cpu")


def _result_type(function: Any, state: Tensor) -> torch.dtype:
    """Returns eager's. Autocast narrows the products, and the whole of an LSTM in oneDNN."""
    if not _is_cast(state):
        return state.dtype
    narrow = torch.get_autocast_dtype("cpu")
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled  # type: ignore[no-untyped-call]
    adds_state = function is torch.gru or (function is torch.lstm and not has_onednn)
    return torch.promote_types(narrow, state.dtype) if adds_state else narrow


def _layers(function: Any, x: Tensor, *arguments: Any, **named: Any) -> Any:
    if named or not _suits(x, arguments[0]):
        return NotImplemented
    initial, weights, has_biases, depth, dropout, trains, is_both_ways, is_batch_first = arguments
    initial, count = [initial] if isinstance(initial, Tensor) else initial, 4 if has_biases else 2
    x = x.transpose(0, 1) if is_batch_first else x
    last: list[Tensors] = []
    dtype = _result_type(function, initial[-1])
    for layer in range(depth):
        x = F.dropout(x, dropout, trains) if layer and dropout else x
        outputs = []
        for is_reversed in (False, True)[: 1 + is_both_ways]:
            own, states = weights[count * len(last) :][:count], [s[len(last)] for s in initial]
            y, *ends = _direction(_CELLS[function], x.flip(0) if is_reversed else x, own, states)
            outputs.append(y.flip(0) if is_reversed else y)
            last.append([end.to(dtype) for end in ends])
        x = torch.cat(outputs, 2).to(dtype)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last, strict=True))


REPLACEMENTS = {function: partial(_layers, function) for function in _CELLS}
