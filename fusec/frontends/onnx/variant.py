"""A model compiled for the feeds that meet some conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names
from fusec.dialects.index import Indices, evaluate
from fusec.frontends.ir import CompiledFunction, as_tuple
from fusec.transforms.place import Choices


@dataclass(frozen=True)
class Import:
    function: FuncOp
    assumptions: Indices = ()
    """Expressions of its sizes that must be at least 0."""
    pinned: Mapping[int, Array] = field(default_factory=dict)
    """The values that arguments must have."""
    observed: Sequence[Array] = ()
    """What the function's last results, which follow the model's own, must come out as."""


def _same(value: Any, expected: Array) -> bool:
    actual = np.asarray(value)
    return actual.shape == expected.shape and actual.tobytes() == expected.tobytes()


class Variant:
    def __init__(self, imported: Import, policy: str, target: str, placement: Choices) -> None:
        self.compiled = CompiledFunction(imported.function, policy, target, placement)
        self.names = argument_names(imported.function)
        self.assumptions = imported.assumptions
        self.pinned = imported.pinned
        self.observed = imported.observed

    def _has_pinned_values(self, arguments: Sequence[Any]) -> bool:
        return all(_same(arguments[at], value) for at, value in self.pinned.items())

    def suits(self, feeds: Mapping[str, Array]) -> bool:
        if feeds.keys() != set(self.names):
            return False
        arguments = [feeds[name] for name in self.names]
        try:
            sizes = self.compiled.executable.bind(arguments)
        except FusecError:
            return False
        return (
            all(sizes.values())
            and all(evaluate(slack, sizes) >= 0 for slack in self.assumptions)
            and self._has_pinned_values(arguments)
        )

    def run_if_planned(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """Only feeds that suit get a plan, so having one stands for the checks of their types."""
        try:
            arguments = [feeds[name] for name in self.names]
        except (KeyError, TypeError):
            return None
        if len(arguments) != len(feeds) or (self.pinned and not self._has_pinned_values(arguments)):
            return None
        if self.observed:
            return self.run_if_confirmed(self.compiled.run_planned, arguments)
        if (result := self.compiled.run_planned(*arguments)) is None:
            return None
        return list(result) if type(result) is tuple else [result]

    def run_if_confirmed(self, call: Any, arguments: Sequence[Any]) -> list[Any] | None:
        """Gives None if a value that the import relied on comes out differently."""
        try:
            result = call(*arguments)
        except FusecError:
            if self.observed:
                return None  # The error may lie on a path that the model would not take.
            raise
        if result is None:
            return None
        results = list(as_tuple(result))
        count = len(results) - len(self.observed)
        return results[:count] if all(map(_same, results[count:], self.observed)) else None
