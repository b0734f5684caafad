"""A variant is a model compiled for the feeds that pass its guards."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusec.api.compiled import CompiledFunction, example_of
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names
from fusec.dialects.graph.control import CallHost, Require

Refuted = tuple[str, ...]
"""The errors of the guards that a call has failed so far. A variant serves calls with its own."""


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
        try:
            sizes = self.compiled.executable.bind([*map(example_of, arguments)])
        except FusecError:
            return False
        return all(sizes.values())

    def run_if_planned(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """Returns None unless the feeds suit, and arrays of their layout have been run before."""
        arguments = self._arguments(feeds)
        if arguments is None or (result := self.compiled.run_planned(*arguments)) is None:
            return None
        return list(result) if type(result) is tuple else [result]
