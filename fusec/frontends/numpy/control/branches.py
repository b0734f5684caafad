"""Builds an `scf.if` from two arms, or selects between their values if they do next to nothing."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from xdsl.dialects import scf

from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.sources import Fill
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.trust import is_constant
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.control.choices import NOTHING, Choice
from fusec.frontends.numpy.control.crossings import Crossing, Values, origins_of
from fusec.frontends.numpy.control.forms import plain
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.frames import is_fusec_file
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.python_arithmetic import negation
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.trace import current_trace

MOST_SELECTED_OPS = 12
"""The most ops on scalars that are worth computing on the chance that they are needed."""


def rule_out(truth: Converted, message: str) -> None:
    """Has the plain function make any call for which this is true."""
    trace = current_trace()
    trace.may_be_refuted = True
    if truth.size is None:
        forbid(truth.tensor, ValueError, message)
    else:
        trace.require(negation(truth).size, message)  # type: ignore[arg-type]


class Branch:
    def __init__(self, truth: Converted, site: Hashable) -> None:
        self.trace = trace = current_trace()
        self.truth = truth
        self.crossing = Crossing(trace.scope, site)
        self.scopes = Scope(trace.scope, site), Scope(trace.scope, site)
        if truth.size is not None:
            for scope, fact in zip(self.scopes, (truth.size, -1 - truth.size), strict=True):
                scope.premises = scope.premises.with_fact(fact)

    def merge(self, given: Sequence[Values]) -> dict[Hashable, Any]:
        """Ends the branch, and returns the values that stand for those of both arms."""
        trace, crossing, arms = self.trace, self.crossing, []
        for scope, values in zip(self.scopes, given, strict=True):
            with trace.inside(scope):
                arms.append((scope, values := {key: plain(x) for key, x in values.items()}))
                crossing.admit(crossing.forms_of(values))
        for scope, values in arms:
            with trace.inside(scope):
                crossing.link(values)
        written = list(dict.fromkeys(x for scope in self.scopes for x in scope.written))
        packed, sources = [], []
        for scope, values in arms:
            with trace.inside(scope):
                packed.append(crossing.pack(values) | {x: x.value for x in written})
                sources.append(crossing.arrays(values))
        types = crossing.types | {x: flow.Joined.of(packed[0][x]) for x in written}
        results = self._selected(packed) if self._is_slight(types) else self._built(packed, types)
        for storage in written:
            storage.assign(results[storage])
        merged = crossing.unpack(results)
        for place, array in crossing.arrays(merged).items():
            array.storage.origins = frozenset().union(*(origins_of(x.get(place)) for x in sources))
        for scope in self.scopes:
            scope.close()
        return merged

    def _is_slight(self, types: dict[Hashable, flow.Joined]) -> bool:
        ops = [op for scope in self.scopes for op in scope.block.ops if not isinstance(op, Fill)]
        are_scalar = (isinstance(op, Elementwise) and not op.spec.rank for op in ops)
        has_arrays = any(each.shape for each in types.values())
        return len(ops) <= MOST_SELECTED_OPS and all(are_scalar) and not has_arrays

    def _selected(self, packed: list[dict[Hashable, Tensor]]) -> dict[Hashable, Tensor]:
        for op in [op for scope in self.scopes for op in scope.block.ops]:
            op.detach()
            self.trace.scope.block.add_op(op)
        condition = self.truth.tensor
        return {key: select(condition, x, packed[1][key]) for key, x in packed[0].items()}

    def _built(
        self, packed: list[dict[Hashable, Tensor]], types: dict[Hashable, flow.Joined]
    ) -> dict[Hashable, Tensor]:
        trace, builder = self.trace, self.trace.builder
        for scope, tensors in zip(self.scopes, packed, strict=True):
            with trace.inside(scope):
                builder.insert(scf.YieldOp(*(x.passed(tensors[key]) for key, x in types.items())))
        size = self.truth.size
        truth = flow.scalar_truth(builder, self.truth.tensor if size is None else size)
        then, other = ([scope.block] for scope in self.scopes)
        builder.insert(op := scf.IfOp(truth, [each.type for each in types.values()], then, other))
        trace.sites[op] = self.crossing.site
        return dict(zip(types, flow.received(builder, [*types.values()], op.results), strict=True))


def choose(truth: Any, then: Callable[[], Any], other: Callable[[], Any], site: Hashable) -> Any:
    """Returns `then() if truth else other()`. Neither may change a Python object."""
    if type(truth) is not Converted:
        return then() if truth else other()
    branch, given = Branch(truth, site), list[Values]()
    for scope, arm in zip(branch.scopes, (then, other), strict=True):
        with branch.trace.inside(scope):
            given.append({None: arm()})
    return branch.merge(given)[None]


def _may_change(option: Any) -> bool:
    """Returns whether the option is a Python object that an action could change, or run code of."""
    kind = type(option)
    if kind is FunctionType:
        return not is_fusec_file(option.__code__.co_filename)
    is_plain = kind in (TracedArray, Converted, Number, tuple, partial) or option is NOTHING
    return not (is_plain or is_constant(option))


def for_each_option(
    choice: Choice, action: Callable[[Any], Any], refused: Sequence[Any], only_passes: bool = False
) -> Any:
    """Returns the action's result for the option that a run has. The `refused` ones are errors.

    An action that `only_passes` its option on, or tests its identity, may be given any object.
    """
    numbers = []
    for number, option in enumerate(choice.options):
        if any(option is each for each in refused):
            rule_out(choice.is_option(number), "a variable has no value that suits this line")
        else:
            numbers.append(number)
    is_unsafe = not only_passes and any(_may_change(choice.options[n]) for n in numbers)
    if not numbers or (is_unsafe and len(numbers) > 1):
        choice.refuse()

    def among(first: int, *rest: int) -> Any:
        truth = choice.is_option(first) if rest else True
        return choose(
            truth, lambda: action(choice.options[first]), lambda: among(*rest), choice.site
        )

    return among(*numbers)
