"""A model compiled for the feeds that meet some conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.api.compiled import example_of
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names
from fusec.dialects.index import Indices, evaluate
from fusec.frontends.onnx.looping import compile_function


def _same(value: Any, expected: Array) -> bool:
    is_alike = isinstance(value, np.ndarray) and value.shape == expected.shape
    return is_alike and value.tobytes() == expected.tobytes()


@dataclass(frozen=True)
class Probe:
    """The part of a model that computes a value that the rest was imported for.

    Where that value is `symbolic`, it gives sizes. They reach the rest as an argument's shape.
    """

    function: FuncOp
    value: Array
    symbolic: Array

    def argument(self, value: Array) -> Array | None:
        """None if the import does not apply to this value."""
        if value.shape != self.value.shape or (value[self.symbolic] < 1).any():
            return None
        if not _same(value[~self.symbolic], self.value[~self.symbolic]):
            return None
        return np.broadcast_to(False, value[self.symbolic].tolist())


@dataclass(frozen=True)
class Import:
    function: FuncOp
    assumptions: Indices = ()
    """Expressions of its sizes that must be at least 0."""
    pinned: Mapping[int, Array] = field(default_factory=dict)
    """The values that arguments must have."""
    hidden: Sequence[Probe | None] = ()
    """What gives the arguments that follow the model's own. None stands for the call's seed."""
    examples: Sequence[Array] = ()
    """Those arguments, for the feeds that it was imported for."""


class Variant:
    def __init__(
        self, imported: Import, policy: str, target: str, placement: Mapping[str, str]
    ) -> None:
        self.compiled = compile_function(imported.function, policy, target, placement)
        names = argument_names(imported.function)
        self.names = names[: len(names) - len(imported.hidden)]
        self.assumptions, self.pinned = imported.assumptions, imported.pinned
        self.examples = imported.examples
        self.hidden = [
            None if probe is None else (probe, compile_function(probe.function, policy, target))
            for probe in imported.hidden
        ]

    def _has_pinned_values(self, arguments: Sequence[Any]) -> bool:
        return all(_same(arguments[at], value) for at, value in self.pinned.items())

    def arguments_for(self, feeds: Mapping[str, Any], seed: Array) -> list[Any] | None:
        """None if the feeds do not suit."""
        if feeds.keys() != set(self.names):
            return None
        arguments = [feeds[name] for name in self.names]
        if not self._has_pinned_values(arguments):
            return None
        try:
            for source in self.hidden:
                argument = seed if source is None else source[0].argument(source[1](*arguments))
                if argument is None:
                    return None
                arguments.append(argument)
            sizes = self.compiled.executable.bind([*map(example_of, arguments)])
        except FusecError:
            return None
        holds = all(sizes.values()) and all(evaluate(x, sizes) >= 0 for x in self.assumptions)
        return arguments if holds else None

    def run_if_planned(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """Only feeds that suit get a plan, so having one stands for the checks of their types."""
        try:
            arguments = [feeds[name] for name in self.names]
        except (KeyError, TypeError):
            return None
        if len(arguments) != len(feeds) or self.hidden:
            return None
        if self.pinned and not self._has_pinned_values(arguments):
            return None
        if (result := self.compiled.run_planned(*arguments)) is None:
            return None
        return list(result) if type(result) is tuple else [result]
