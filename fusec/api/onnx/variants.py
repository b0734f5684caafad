"""A variant is a model compiled for the feeds that pass its guards."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.api.compiled import CompiledFunction, as_tuple, example_of
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names, result_names, return_op
from fusec.dialects.graph.control import CallHost, Require
from fusec.dialects.index import substitute
from fusec.dialects.tensors import spec_of
from fusec.transforms.aliasing import alias_results

Refuted = tuple[str, ...]
"""The errors of the guards that a call has failed so far. A variant serves calls with its own."""
Aliases = frozenset[tuple[str, str]]
"""The outputs that a call wants in the memory of inputs, each with that input."""


def _same(value: Any, expected: Array) -> bool:
    is_alike = isinstance(value, np.ndarray) and value.shape == expected.shape
    return is_alike and value.tobytes() == expected.tobytes()


class ModelVariant:
    """One compiled import. Its types, preconditions and static inputs say which calls it serves."""

    def __init__(
        self,
        compiled: CompiledFunction,
        static_inputs: Mapping[str, Array] = {},
        refuted: Refuted = (),
    ) -> None:
        self.compiled, self.static_inputs, self.refuted = compiled, static_inputs, refuted
        function = compiled.executable.function
        self.names = argument_names(function)
        self.draws_noise = any(isinstance(op, CallHost) for op in function.body.ops)
        self._results = [
            *zip(result_names(function), map(spec_of, return_op(function).operands), strict=True)
        ]
        self.aliased: dict[Aliases, ModelVariant] = {}
        """The forms of this variant that store outputs in inputs."""
        self._stored: list[tuple[int, str]] = []
        """The position of each output that is stored, in order, and the input that takes it."""

    def with_aliases(
        self, aliases: Aliases, build: Callable[[FuncOp], CompiledFunction]
    ) -> "ModelVariant":
        """Returns the form that stores what outputs it can. It shares the prepared weights."""
        if aliases not in self.aliased:
            function = self.compiled.executable.weights.prepared.clone()
            outputs = result_names(function)
            variant = self
            if stored := alias_results(function, dict(sorted(aliases))):
                variant = ModelVariant(build(function), self.static_inputs, self.refuted)
                # To store last would take a copy of each cache, and a compile of its own.
                variant.compiled.executable.defers_writes = False
                variant._stored = sorted((outputs.index(y), x) for y, x in stored.items())
            self.aliased[aliases] = variant
        return self.aliased[aliases]

    @property
    def guesses(self) -> bool:
        """Whether a guard may find, during a run, that this variant does not suit the call."""
        ops = self.compiled.executable.function.walk()
        return any(isinstance(op, Require) and op.is_guess for op in ops)

    def _arguments(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        try:
            arguments = [feeds[name] for name in self.names]
        except (KeyError, TypeError):
            return None
        for name, value in self.static_inputs.items():
            if not _same(feeds[name], value):
                return None
        return arguments if len(arguments) == len(feeds) else None

    def suits(self, feeds: Mapping[str, Any]) -> bool:
        if (arguments := self._arguments(feeds)) is None:
            return False
        executable = self.compiled.executable
        try:
            sizes = executable.bind([*map(example_of, arguments)])
        except FusecError:
            return False
        return all(sizes.values()) or executable.symbolic_constraints(sizes) is not None

    def may_store(self, feeds: Mapping[str, Any], buffers: Mapping[str, Array | None]) -> bool:
        """Returns whether each result is sure to fit its buffer, so no error follows a store."""
        copied = [(x, spec) for name, spec in self._results if (x := buffers.get(name)) is not None]
        if not copied:
            return True
        try:
            sizes = self.compiled.executable.bind([example_of(feeds[name]) for name in self.names])
        except (FusecError, KeyError):
            return False
        return all(
            (x.dtype, x.shape)
            == (spec.dtype.numpy, tuple(substitute(n, sizes) for n in spec.shape))
            for x, spec in copied
        )

    def run_if_planned(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """Returns None unless the feeds suit, and arrays of their layout have been run before."""
        arguments = self._arguments(feeds)
        if arguments is None or (result := self.compiled.run_planned(*arguments)) is None:
            return None
        return self._outputs(result, feeds)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._outputs(self.compiled(*(feeds[name] for name in self.names)), feeds)

    def _outputs(self, result: Any, feeds: Mapping[str, Any]) -> list[Any]:
        outputs = list(as_tuple(result))
        for position, name in self._stored:
            outputs.insert(position, feeds[name])
        return outputs
