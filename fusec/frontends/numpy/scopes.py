"""The blocks that a trace adds ops to: the function's body, and those of its loops and branches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any

from xdsl.ir import Block

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Index
from fusec.dialects.premises import Premises


class Scope:
    """One block, with what is known in it. `site` stands for its loop or branch in the source."""

    def __init__(
        self, parent: Scope | None = None, site: Hashable = None, is_loop: bool = False
    ) -> None:
        self.parent, self.site, self.is_loop = parent, site, is_loop
        self.block = Block()
        self.is_counted = False
        """True for the body of a loop whose number of steps is known as it starts."""
        self.can_leave = False
        """True if that number is only an upper bound."""
        self.appends: dict[Hashable, int] = {}
        """The number of times that such a body has appended to each list."""
        self._ordinals = count()
        self.key: tuple[int, ...] = parent.next_key() if parent else ()
        self.premises: Premises = parent.premises if parent else Premises()
        self.bound: ChainMap[Hashable, Index] = parent.bound.new_child() if parent else ChainMap()
        """The sizes that have been bound, by what they were bound to."""
        self.outside: dict[Any, Tensor | None] = {}
        """What each storage that the block uses held before it."""
        self.initial: dict[Any, Tensor] = {}
        """What each of those holds as the block starts. In a loop, that is a block argument."""
        self.final: dict[Any, Tensor] = {}
        """What each of those held when the trace last left the block."""

    def next_key(self) -> tuple[int, ...]:
        """Returns a key for a size or an inner block, which is the same in the next attempt."""
        return (*self.key, next(self._ordinals))

    def outwards(self) -> Iterator[Scope]:
        """Yields this scope, and then those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def is_within(self, other: Scope) -> bool:
        return other in self.outwards()

    def close(self) -> None:
        """Lets go of the storages, whose lives show whether a write has to reach them."""
        self.outside, self.initial, self.final = {}, {}, {}

    @property
    def written(self) -> list[Any]:
        """The storages from outside that the block has changed."""
        return [x for x, value in self.final.items() if value.value is not self.initial[x].value]
