"""Finds what a host call gives, by making it on stand-ins for its operands.

Stand-ins are small, so that the first call does not take several times as long as the others. They
differ in their sizes and values, which shows whether a result's size follows a formula. What comes
of it is only a guess, which every run checks.
"""

import copy
import gc
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fusec.dialects.control import own_sizes
from fusec.dialects.dtypes import Array
from fusec.dialects.index import Index, evaluate, names, product, variable
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.trust import is_named_tuple
from fusec.frontends.numpy.host.running import (
    GENERATORS,
    GLOBAL_GENERATOR,
    is_from_users_code,
    restore,
    state_of,
)
from fusec.frontends.numpy.host.templates import Operand, Template, Unsuitable, inverse
from fusec.frontends.numpy.new_layouts import order_of
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace

MOST_ELEMENTS = 1 << 13
"""The elements to which a stand-in is cut down. Even an eigensolver takes only milliseconds."""

_probing = threading.RLock()
"""The lock for the filters of warnings, which all threads share."""
os.register_at_fork(
    before=_probing.acquire, after_in_parent=_probing.release, after_in_child=_probing.release
)

Sizes = Mapping[str, int]


class Leaf(NamedTuple):
    """An array or a number among the results. Its sizes are None where they may come from data."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[Index | None, ...]
    order: tuple[int, ...]


class Node(NamedTuple):
    """A list, a tuple or a dict among the results."""

    kind: type
    parts: tuple["Tree", ...]
    keys: Sequence[Any]


Tree = Node | Leaf | int | None
"""The form of a result. An integer is the number of an operand that is written and returned."""


def leaves(tree: Tree) -> list[Leaf]:
    if isinstance(tree, Node):
        return [leaf for part in tree.parts for leaf in leaves(part)]
    return [tree] if isinstance(tree, Leaf) else []


def mapped(tree: Tree, function: Callable[[Leaf], Leaf]) -> Tree:
    if isinstance(tree, Node):
        return tree._replace(parts=tuple(mapped(part, function) for part in tree.parts))
    return function(tree) if isinstance(tree, Leaf) else tree


@dataclass(frozen=True)
class Outcome:
    tree: Tree
    written: frozenset[int]
    """The operands that the callee writes to, or needs to be writable."""
    draws: bool
    """True if the callee uses NumPy's global generator."""
    sizes: Sizes = field(default_factory=dict)

    @property
    def form(self) -> Tree:
        """The tree with only the rank of each shape."""
        return mapped(self.tree, lambda x: x._replace(shape=(None,) * len(x.shape), order=()))


def _tree_of(result: Any, given: dict[int, Array], written: set[int], made: list[Array]) -> Tree:
    """Returns the form of a result, and adds its new arrays to `made`."""
    kind = type(result)
    if result is None:
        return None
    is_dict = kind is dict and all(type(key) is str for key in result)
    if kind in (list, tuple) or is_dict or is_named_tuple(result):
        keys = list(result) if is_dict else range(len(result))
        return Node(kind, tuple(_tree_of(result[key], given, written, made) for key in keys), keys)
    if kind in (bool, int, float) or issubclass(kind, np.generic):
        return Leaf(kind, np.asarray(result).dtype, (), ())
    if kind is not np.ndarray:
        raise Unsuitable
    for number in written:
        if result is given[number]:
            return number
    others = (*given.values(), *made)
    if not result.flags.writeable or any(np.may_share_memory(result, x) for x in others):
        raise Unsuitable
    made.append(result)
    order = range(result.ndim) if result.flags.c_contiguous else order_of(result.strides)
    return Leaf(kind, result.dtype, result.shape, tuple(order))


def _general(values: Array, position: int) -> Array:
    """Returns values of no special structure, but that a square matrix is far from singular."""
    if values.ndim > 1 and values.shape[-1] == values.shape[-2]:
        return np.asarray(values + np.eye(values.shape[-1]) * values.shape[-1])
    return np.sort(values) if values.ndim else values + position


def _special(values: Array, position: int) -> Array:
    """Returns positive definite matrices, and other arrays as probabilities."""
    if values.ndim > 1 and values.shape[-1] == values.shape[-2]:
        return _general(values + values.mT, position)
    return _general(values, position) / values.sum(-1, keepdims=True) if values.ndim else values


def _tied(values: Array, position: int) -> Array:
    return np.ones_like(values)


def _example(operand: Operand, shape: Sequence[int]) -> Array | None:
    """Returns a corner of the values that the operand, or the array that it began as, has now."""
    tracer = operand.tracer
    found: Any = None
    if type(tracer) is Number:
        found = np.asarray(tracer.example)
    elif type(tracer) is np.ndarray:
        found = tracer
    elif type(tracer) is TracedArray and not tracer.node.depth:
        found = tracer.storage.example
    if found is None and all(isinstance(size, int) for size in operand.tensor.shape):
        trace, value = current_trace(), operand.tensor.value
        if not any(map(own_sizes, trace.known_slice(value) or ())):  # It would fix those sizes.
            found = trace.known_value(value)
    if type(found) is not np.ndarray or found.ndim != len(shape):
        return None
    key: Any = (*map(slice, shape), ...)
    corner = found[key]
    return corner if corner.shape == tuple(shape) and np.isfinite(corner).all() else None


class _Prober:
    def __init__(self, template: Template) -> None:
        self.operands = template.operands
        self.objects = [watcher.real for watcher in template.objects]
        parameters = "".join(f", p{n}" for n in range(len(self.operands)))
        self.invoke = eval(f"lambda objects{parameters}: {template.text}", {**template.constants})
        self.random = np.random.default_rng(0)
        counts = [x.size for x in self.operands if x.size is not None]
        self.known = [*counts, *(size for x in self.operands for size in x.tensor.shape)]
        """The sizes that a result's may follow from."""
        self.rank = max([1, len(counts), *(x.tensor.rank for x in self.operands)])

    def _stand_in(self, position: int, sizes: Sizes, style: Any, is_real: bool) -> Any:
        operand = self.operands[position]
        if operand.size is not None:
            return operand.kind(evaluate(operand.size, sizes))
        shape = [evaluate(size, sizes) for size in operand.tensor.shape]
        values = _example(operand, shape) if is_real or type(operand.tracer) is Number else None
        if values is None:
            values = np.asarray(self.random.uniform(0.05, 0.95, shape))
            if operand.dtype.kind in "iub":
                values = values * 3 + (position + 1 if not shape else 0)
                values = _tied(values, position) if style is _tied else values.astype(int)
            else:
                values = style(values, position)
        laid_out = np.array(np.transpose(values, operand.order), operand.dtype, order="C")
        array = laid_out.transpose(inverse(operand.order))
        return array if operand.kind is np.ndarray else operand.kind(array[()])

    def _call(self, given: Sequence[Any], writable: set[int]) -> Outcome | None:
        """Returns what a call does with copies of the stand-ins, or None if it raises."""
        passed = [np.array(x) if type(x) is np.ndarray else x for x in given]
        arrays = {n: x for n, x in enumerate(passed) if type(x) is np.ndarray}
        for number, array in arrays.items():
            array.flags.writeable = number in writable
        objects = [copy.deepcopy(x) if type(x) in GENERATORS else x for x in self.objects]
        before = state_of(GLOBAL_GENERATOR)
        try:
            with current_trace().suspended():
                result = self.invoke(objects, *passed)
        except Exception as error:
            if is_from_users_code(error.__traceback__):
                raise
            return None
        finally:
            if draws := not _are_equal(state_of(GLOBAL_GENERATOR), before):
                restore(GLOBAL_GENERATOR, before)
        # Compiled code may ignore the flag.
        written = writable | {n for n, x in arrays.items() if x.tobytes() != given[n].tobytes()}
        tree = _tree_of(result, arrays, written, made := list[Array]())
        references = [weakref.ref(x.base if type(x.base) is np.ndarray else x) for x in made]
        del result, made
        if any(each() is not None for each in references):
            gc.collect(0)
            if any(each() is not None for each in references):
                raise Unsuitable  # The callee keeps it, so the program could not take it over.
        return Outcome(tree, frozenset(written), draws)

    def probe(self, sizes: Sizes, style: Any, is_real: bool = False) -> Outcome | None:
        """Returns the outcome of a call with as few writable operands as it needs."""
        if any(evaluate(size, sizes) < 0 for x in self.operands for size in x.tensor.shape):
            return None
        given = [self._stand_in(n, sizes, style, is_real) for n in range(len(self.operands))]
        writable = {n for n, x in enumerate(given) if type(x) is np.ndarray}
        outcome = self._call(given, set())
        if outcome is None and writable and (outcome := self._call(given, writable)):
            for number in sorted(writable) if len(writable) > 1 else ():
                if fewer := self._call(given, writable - {number}):
                    outcome, writable = fewer, writable - {number}
        return outcome and replace(outcome, sizes=sizes)

    def outcomes(self) -> list[Outcome]:
        """Returns the outcome of the first probe that works, and those of some variations on it."""
        example = current_trace().shapes.example
        real = {name: example(variable(name)) for size in self.known for name in names(size)}
        longest = round(MOST_ELEMENTS ** (1 / self.rank))
        ranked = sorted(set(real.values()))
        small = {name: min(n, longest + 5 * ranked.index(n)) for name, n in real.items()}
        styles = (_general, True), (_general, False), (_special, True), (_special, False)
        # What is left of an axis beside a loop's counter must not be negative.
        early = {name: 2 if is_bound(variable(name)) else n for name, n in small.items()}
        for sizes in {tuple(x.values()): x for x in (small, early, real)}.values():
            for style, is_real in (*styles, (_tied, False)):
                if first := self.probe(sizes, style, is_real):
                    return [first, *self._variations(first, style, is_real)]
        raise Unsuitable

    def _variations(self, first: Outcome, style: Any, is_real: bool) -> Iterator[Outcome]:
        shapes: list[Any] = [x.shape for x in leaves(first.tree)]
        if not any(shapes):
            return
        shapes += ([evaluate(n, first.sizes) for n in x.tensor.shape] for x in self.operands)
        if max(map(np.prod, shapes)) > 16 * MOST_ELEMENTS:
            return
        order = sorted(first.sizes, key=first.sizes.__getitem__)
        probes = [self.probe(first.sizes, _tied)]
        for step in (1, 4):
            grown = {name: first.sizes[name] + step * (n + 1) for n, name in enumerate(order)}
            probes.append(self.probe(grown, style) or self.probe(grown, style, is_real))
        yield from (each for each in probes if each and each.form == first.form)


def _are_equal(left: Any, right: Any) -> bool:
    if type(left) is dict:
        return left.keys() == right.keys() and all(_are_equal(left[k], right[k]) for k in left)
    return bool(np.array_equal(left, right))


def _formulas(known: Sequence[Index]) -> Iterator[Index]:
    """Yields the expressions that a result's size commonly is, give or take a constant."""
    sizes = list(dict.fromkeys(known))
    yield from sizes
    for size in sizes:
        yield from (size // 2, (size + 1) // 2, 2 * size)
    for left, right in itertools.permutations(sizes, 2):
        yield from (left + right, left - right, product([left, right]))


def _fitted(values: Sequence[int], probes: Sequence[Sizes], known: Sequence[Index]) -> Index | None:
    """Returns an expression that has these values at these sizes, if a simple one does."""

    def offsets(formula: Index) -> set[int]:
        return {n - evaluate(formula, sizes) for n, sizes in zip(values, probes, strict=True)}

    for size in known:
        if not isinstance(size, int) and offsets(size) == {0}:
            return size
    if len(set(values)) == 1:
        return values[0]
    for formula in _formulas(known):
        offset, *others = offsets(formula)
        if not others:
            return formula + offset
    return None


def guess_outcome(template: Template) -> Outcome:
    """Returns what the call is likely to do. It raises Unsuitable if that is not to be found."""
    prober = _Prober(template)
    with _probing, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        outcomes = prober.outcomes()
    probes = [each.sizes for each in outcomes]
    alike = zip(*(leaves(each.tree) for each in outcomes), strict=True)

    def fitted(leaf: Leaf) -> Leaf:
        axes: Any = zip(*(each.shape for each in next(alike)), strict=True)
        return leaf._replace(shape=tuple(_fitted(x, probes, prober.known) for x in axes))

    written = frozenset[int]().union(*(each.written for each in outcomes))
    return Outcome(mapped(outcomes[0].tree, fitted), written, any(x.draws for x in outcomes))
