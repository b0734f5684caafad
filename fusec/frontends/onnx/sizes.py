"""The sizes of a model: symbols for its inputs' dimensions, and sizes that are bound as it runs.

A model does not say how its sizes are related, so that is learnt from its ops. Where one needs two
of the inputs' sizes to be equal, the solver defines a symbol by the others. Where it needs that of
a bound size, the program checks it, and later nodes see slices that have the one expression.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.ir import Attribute, SSAValue

from fusec.dialects import index
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder
from fusec.dialects.graph.control import WrongGuess
from fusec.dialects.index import Expr, Index, Indices, names, substitute, variable
from fusec.dialects.solver import Solved, Solver, solutions
from fusec.frontends.onnx.model import Port

_RESERVED = {*index.FUNCTIONS, "true", "false", "inf", "nan"}

_NEEDS_SOURCE = "which only an InferenceSession on the original ONNX model can follow"


class NeedsFeeds(FusecError):
    """The import cannot go on without the inputs of a call."""


class NeedsValue(Exception):
    """A node needs, at compile time, tensors or sizes that are known only as the model runs."""

    def __init__(self, *needed: SSAValue | str) -> None:
        self.needed = needed


class NeedsUnrolling(BaseException):
    """Restarts the import, with the loop at this place unrolled."""

    def __init__(self, place: Attribute | None) -> None:
        self.place = place


class Equated(BaseException):
    """Converts the current node again, as two sizes are checked to be equal from here on."""


@dataclass
class Scope:
    """What is known from some point to the end of the block that is being built."""

    is_branch: bool = False
    counters: tuple[tuple[Index, Index | None], ...] = ()
    """The counter of each loop around it, outermost first, with its trip count if it has one."""
    definitions: dict[str, Index] = field(default_factory=dict)
    equals: dict[Index, Index] = field(default_factory=dict)
    """The replacement for each formula that is equal to another, and defines no one symbol."""
    memo: dict[object, Any] = field(default_factory=dict)
    """Sizes and tensors that were built here, by what they were built from."""


class Sizes(Solver):
    """The solver for a model. Any feeds give its example sizes, and without them it has none."""

    allows_empty = True

    def __init__(
        self,
        ports: Sequence[Port],
        feeds: Mapping[str, Array] | None,
        is_final: bool = False,
        refuted: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.has_examples = feeds is not None
        self.is_final = is_final
        """If true, no session can import the model again, so more is left to run time."""
        self.refuted = refuted
        """The errors that the guards of earlier variants have raised for this call."""
        self.may_guess = True
        self.guess_numbers = itertools.count(1)
        """The numbers that tell the current node's guesses apart."""
        self.is_evaluating = False
        """If true, some inputs are static, so the import does a part of the call's own work."""
        self._symbols: dict[object, Index] = {}
        self.shapes: dict[str, Indices] = {
            port.name: self._shape(port, None if feeds is None else feeds[port.name].shape)
            for port in ports
        }
        self.start(GraphBuilder(id))

    def start(self, builder: GraphBuilder) -> None:
        """Begins an import. Of earlier ones, only the definitions of the inputs' sizes stay."""
        self.builder, self.scope, self.has_guessed = builder, Scope(), False
        self.assumptions.clear()

    def _shape(self, port: Port, actual: tuple[int, ...] | None) -> Indices:
        if port.dims is None and actual is None:
            raise NeedsFeeds(f"the rank of the input {port.name!r} is not declared")
        dims = (None,) * len(actual or ()) if port.dims is None else port.dims
        shape: list[Index] = []
        for axis, dim in enumerate(dims):
            example = 1 if actual is None else actual[axis]
            if isinstance(dim, int) or example == 0:
                shape.append(dim if isinstance(dim, int) else 0)
                continue
            key = dim or (port.name, axis), example
            if key not in self._symbols:
                self._symbols[key] = self.new_symbol(example, dim or f"{port.name}_{axis}")
            shape.append(self._symbols[key])
        return tuple(shape)

    def new_symbol(self, example: int, stem: str = "") -> Expr:
        stem = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")[:40]
        stem = stem if stem[:1].isalpha() and stem not in _RESERVED else f"n{stem}"
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        self.examples[name := next(x for x in candidates if x not in self.examples)] = example
        return variable(name)

    @property
    def symbols(self) -> set[str]:
        return {name for shape in self.shapes.values() for size in shape for name in names(size)}

    @contextmanager
    def nested(self, counter: Index | None, count: Index | None) -> Iterator[None]:
        """Surrounds the block of a loop, or of a branch, which has no counter."""
        outer = self.scope
        copies = {**outer.definitions}, {**outer.equals}, {**outer.memo}
        counters = outer.counters if counter is None else (*outer.counters, (counter, count))
        self.scope = Scope(counter is None or outer.is_branch, counters, *copies)
        try:
            yield
        finally:
            self.scope = outer

    def is_bound(self, *sizes: Index) -> bool:
        """Returns whether any of the sizes depends on one that is bound as the model runs."""
        return any(name not in self.examples for size in sizes for name in names(size))

    def is_local(self, *sizes: Index) -> bool:
        """Returns whether a relation between these sizes may hold only in the current block."""
        return self.is_bound(*sizes) or (self.scope.is_branch and any(map(names, sizes)))

    def resolved(self, size: Index) -> Index:
        """Returns the expression that stands for all the sizes known to be equal to this one."""
        size = substitute(size, self.scope.definitions)
        return self.scope.equals.get(size, size)

    def named(self, size: Index) -> Index:
        """Returns one name for a formula of bound sizes, which must not be negative."""
        if not self.is_bound(size) or (not index.calls(size) and self.proves(size)):
            return size
        if size not in self.scope.memo:
            self.scope.memo[size] = flow.named(self.builder, size)
        return self.resolved(self.scope.memo[size])

    def proves(self, constraint: Index) -> bool:
        for counter, count in reversed(self.scope.counters):
            slope = index.coefficient(constraint, str(counter))
            if count is not None and isinstance(slope, int) and slope < 0:
                constraint = substitute(constraint, {str(counter): count - 1})
        return super().proves(constraint)

    def example(self, size: Index) -> int:
        if self.is_bound(size):
            raise NeedsValue(*names(size))
        if isinstance(size, Expr) and not self.has_examples:
            listed = ", ".join(sorted(size.names))
            raise NeedsFeeds(f"what it does depends on the value of {listed}")
        return super().example(size)

    def _may_be_zero(self, size: Index) -> bool:
        return not self.has_examples or super()._may_be_zero(size)

    def _is_stretched(self, size: Index) -> bool:
        return self.has_examples and not self.is_bound(size) and super()._is_stretched(size)

    def holds(self, constraint: Index, *, is_usual: bool = False) -> bool:
        """Returns whether the constraint holds. Without feeds, one that `is_usual` is assumed."""
        if (is_true := self.proves(constraint)) or self.proves(-1 - constraint):
            return is_true
        if is_usual and not self.has_examples and not self.is_bound(constraint):
            self.assume(constraint)
            return True
        return super().holds(constraint)

    def refutations(self, message: str) -> int:
        """Returns how often the current node's guard with this message has failed for the call."""
        return self.refuted.count(str(WrongGuess(message, self.builder.location)))

    def guess(self, constraint: Index, usual: bool, surprise: str) -> bool:
        """Returns whether a constraint on bound sizes holds, and has the program check the answer.

        The answer is the usual one, or the other once that is refuted. If both are, the constraint
        differs between the steps of a loop, and is no matter for a guess. `surprise` says what
        has happened if the usual answer is wrong, for a model that cannot be imported again.
        """
        if self.proves(constraint) or self.proves(-1 - constraint) or not self.is_bound(constraint):
            return self.holds(constraint)
        if (key := ("guess", constraint)) not in self.scope.memo:
            number = next(self.guess_numbers)
            message = f"{surprise}{f' (check {number})' * (number > 1)}, {_NEEDS_SOURCE}"
            if not self.may_guess or (count := self.refutations(message)) > 1:
                raise NeedsValue(*names(constraint))
            self.has_guessed, self.scope.memo[key] = True, usual != bool(count)
            guard = constraint if self.scope.memo[key] else -1 - constraint
            flow.require(self.builder, guard, message, is_guess=True)
        return bool(self.scope.memo[key])

    def guess_one(self, size: Index) -> bool:
        """Returns whether a size that decides a rank is 1. A bound one is guessed not to be."""
        if not self.is_bound(size):
            return self.equal(size, 1)
        surprise = "a size that comes from data is 1, so the result would lose that axis"
        return not self.guess(self.maximum(size - 1, 1 - size) - 1, True, surprise)

    def equal(self, left: Index, right: Index) -> bool:
        gap = left - right
        if self.proves(-1 - gap) or not (self.holds(-gap) and self.holds(gap)):
            return False
        self.unify(left, right)
        return True

    def minimum(self, left: Index, right: Index) -> Index:
        if self.proves(left - right):
            return right
        if self.proves(right - left) or (self.has_examples and not self.is_bound(left, right)):
            return left if self.holds(right - left) else right
        return index.minimum(left, right)

    def maximum(self, left: Index, right: Index) -> Index:
        least = self.minimum(left, right)
        return right if least == left else left if least == right else index.maximum(left, right)

    def if_negative(self, size: Index, then: Index, otherwise: Index) -> Index:
        """Returns a formula that is `then` where the size is negative, and else `otherwise`."""
        return otherwise + (then - otherwise) * self.minimum(self.maximum(-size, 0), 1)

    def define(self, definitions: Mapping[str, Index]) -> Solved:
        for name, shape in self.shapes.items():
            self.shapes[name] = tuple(substitute(size, definitions) for size in shape)
        return super().define(definitions)

    def substitute_in_scope(self, definitions: Mapping[str, Index]) -> None:
        def changed(size: Index) -> Index:
            return substitute(size, definitions)

        self.scope = replace(
            self.scope,
            definitions={name: changed(size) for name, size in self.scope.definitions.items()},
            equals={changed(size): changed(other) for size, other in self.scope.equals.items()},
            memo={},
        )

    def divide(self, total: Index, divisor: Index) -> Index:
        if not self.is_local(total, divisor) or index.exact_quotient(total, divisor) is not None:
            return super().divide(total, divisor)
        quotient = self.named(total // divisor)
        message = "the number of elements is not a multiple of the other sizes"
        flow.require_equal(self.builder, total, quotient * divisor, message)
        return quotient

    def unify(self, left: Index, right: Index) -> None:
        gap, scope = left - right, self.scope
        if isinstance(gap, int) or not self.is_local(gap):
            return super().unify(left, right)
        if (key := ("equal", left, right)) in scope.memo:
            return None  # The node made these sizes itself, so no slice of its inputs helps.
        scope.memo[key] = None
        flow.require_equal(self.builder, left, right, "two sizes that must be equal are not")
        newest_first = sorted(names(gap), key=self._age, reverse=True)
        if solved := solutions(gap, newest_first):
            name, value = min(solved, key=lambda found: not self.proves(found[1]))
            earlier = {n: substitute(x, {name: value}) for n, x in scope.definitions.items()}
            scope.definitions = {**earlier, name: value}
        else:
            simpler, other = sorted((left, right), key=lambda x: (self.is_bound(x), len(str(x))))
            scope.equals[other] = simpler
        raise Equated

    def _age(self, name: str) -> tuple[bool, int]:
        """Returns a sort key. Bound sizes are numbered in order, after all the inputs' symbols."""
        if name in self.examples:
            return False, list(self.examples).index(name)
        return True, int(re.sub(r"\D", "", name))
