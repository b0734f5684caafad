"""Runs a graph with its weights folded and packed once, for the option `freeze`.

Dynamo gives one graph to every instance of a class, with the weights as arguments. So the graph is
*bound* to each set of weights that it is called with, and bound again if one of them has changed.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import compress, count
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version
from torch.fx import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusec._private.aot_autograd import boxed
from fusec._private.torch import bits_of, is_fake_mode_active, version_of
from fusec.dialects.graph.parameters import Origin
from fusec.frontends.torch.values import DTYPES

Run = Callable[[list[Any]], Any]
FEWEST_CALLS = 16
"""The calls that a binding must serve to have been worth making."""
LARGEST_COMPARED = 1 << 16
"""The size in bytes up to which a buffer of one axis is compared by value on each call.

Batch norm updates its statistics without counting a version.
"""

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_lock = threading.RLock()
_numbers = count()


class Weight:
    """A parameter or buffer as it is at one moment. It keeps the memory alive, but not the tensor.

    Its name and origin are the same in every graph, which therefore share what is packed from it.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.name, self.origin = f"weight{next(_numbers)}", Origin()
        self.tensor = weakref.ref(tensor)
        self.array = bits_of(tensor).view(DTYPES[tensor.dtype].numpy)
        self.address, self.layout = tensor.data_ptr(), _layout(tensor)
        self.version = None if tensor.is_inference() else version_of(tensor)
        is_vector = tensor.ndim == 1 and tensor.nbytes <= LARGEST_COMPARED
        is_compared = is_vector and not isinstance(tensor, torch.nn.Parameter)
        self.contents = self.array.tobytes() if is_compared else None

    def is_current(self) -> bool:
        tensor = self.tensor()
        if tensor is None or (tensor.data_ptr(), _layout(tensor)) != (self.address, self.layout):
            return False
        has_version = self.version is None or self.version == version_of(tensor)
        return has_version and (self.contents is None or self.contents == self.array.tobytes())


Weights = Mapping[Node, Weight]


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


_weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
"""The latest `Weight` of each tensor that some graph is bound to, by the tensor's id."""


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Counts a version for the frozen weights that a fused optimiser changed, as torch does not."""
    if not torch.compiler.is_compiling():
        for group in (each for each in optimizer.param_groups if each.get("fused")):
            increment_version([x for x in group["params"] if id(x) in _weights])


_watch_optimizers = cache(lambda: register_optimizer_step_post_hook(_count_step))


def _weight_of(tensor: torch.Tensor) -> Weight:
    _watch_optimizers()
    if (weight := _weights.get(id(tensor))) is None or not weight.is_current():
        weight = _weights[id(tensor)] = Weight(tensor)
    return weight


class _Binding:
    """A graph that is bound to some weights."""

    def __init__(self, weights: Weights, run: Run, release: Callable[..., None]):
        self.weights, self.run, self.calls = weights, run, 0
        self.suspects: set[Node] = set()
        """The weights whose change ended a short-lived binding just before this one."""
        each = weights.values()
        self._watches = [weakref.ref(weight.tensor(), release) for weight in each]
        self._addresses = [weight.address for weight in each]
        self._has_version = [weight.version is not None for weight in each]
        self._versions = [weight.version for weight in each if weight.version is not None]
        self._arrays = [weight.array for weight in each if weight.contents is not None]
        self._contents = [weight.contents for weight in each if weight.contents is not None]

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Makes each `Weight`'s test in loops that run in C. Dynamo has guarded the layouts."""
        return (
            [*map(torch.Tensor.data_ptr, tensors)] == self._addresses
            and [*map(version_of, compress(tensors, self._has_version))] == self._versions
            and [*map(np.ndarray.tobytes, self._arrays)] == self._contents
        )


class FrozenGraph:
    """A graph and its bindings. `positions` says which argument each frozen input is."""

    def __init__(self, positions: Mapping[Node, int], bind: Callable[[Weights], Run]) -> None:
        self._positions, self._bind = dict(positions), bind
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._unbound: Run | None = None
        self._released: tuple[dict[Node, weakref.ref[torch.Tensor]], set[Node]] = {}, set()
        """The tensors and suspects of a short-lived binding that lost one of its tensors."""

    def function(self) -> Run:
        def run(arguments: list[Any]) -> Any:
            return self._run_for(arguments)(arguments)

        return boxed(run)

    def _run_for(self, arguments: list[Any]) -> Run:
        tensors = [*map(arguments.__getitem__, self._positions.values())]
        binding = self._bindings.get(tuple(map(id, tensors)))
        if binding is None or not binding.is_current(tensors):
            with _lock:
                if is_fake_mode_active() or not {*map(type, tensors)} <= _PLAIN:
                    self._unbound = self._unbound or self._bind({})
                    return self._unbound
                binding = self._bound_to(arguments)
        binding.calls += 1
        return binding.run

    def _bound_to(self, arguments: list[Any]) -> _Binding:
        # An outdated binding lives until the new one is made, which reuses its unchanged parts.
        outdated = self._bindings.pop(self._key(arguments), None)
        suspects = self._thaw(outdated)
        weights = {node: _weight_of(arguments[n]) for node, n in self._positions.items()}
        key, graph = self._key(arguments), weakref.ref(self)

        def release(_: object) -> None:
            if (alive := graph()) is not None:
                alive._release(key)

        binding = self._bindings[key] = _Binding(weights, self._bind(weights), release)
        binding.suspects = suspects
        return binding

    def _key(self, arguments: list[Any]) -> tuple[int, ...]:
        return tuple(id(arguments[n]) for n in self._positions.values())

    def _release(self, key: tuple[int, ...]) -> None:
        binding = self._bindings.pop(key, None)
        if binding is not None and binding.calls < FEWEST_CALLS:
            self._released = (
                {node: x.tensor for node, x in binding.weights.items()},
                binding.suspects,
            )

    def _thaw(self, outdated: _Binding | None) -> set[Node]:
        """Makes arguments of the weights that have ended two short-lived bindings in a row.

        Returns all those that ended the last one.
        """
        (tensors, suspects), self._released = self._released, ({}, set())
        changed = {node for node, tensor in tensors.items() if tensor() is None}
        if outdated is not None and outdated.calls < FEWEST_CALLS:
            changed = {node for node, x in outdated.weights.items() if not x.is_current()}
            suspects = outdated.suspects
        if thawed := changed & suspects:
            self._positions = {x: n for x, n in self._positions.items() if x not in thawed}
            self._bindings = {}
        return changed
