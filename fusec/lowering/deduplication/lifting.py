"""Lifts sizes and numbers out of a kernel and into its calls, so that more kernels are equal.

A kernel's numbers are the extents of its loops and the coefficients of its indices.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

from fusec.dialects import host, loop
from fusec.dialects.index import (
    FUNCTIONS,
    Call,
    Expr,
    Index,
    Indices,
    Monomial,
    from_terms,
    map_factors,
    substitute,
    terms,
    variable,
)
from fusec.dialects.op import Op
from fusec.lowering.calls import bound_names, size_arguments

_INDEX_PARAMS = ("at", "when", "size", "extent")
Arguments = dict[str, Index]


def lift_sizes(kernel: loop.Kernel, calls: Sequence[host.Call]) -> None:
    """Numbers the loops and sizes, and has the calls work out all that depends on sizes alone."""
    givens = [size_arguments(kernel, call) for call in calls]
    loops = {name: variable(f"i{number}") for number, name in enumerate(bound_names(kernel))}
    loops |= {name: variable(name) for name in (loop.LANE.text, *kernel.built_in_names)}
    sizes: dict[Indices, Expr] = {}
    renamed: dict[str, Expr] = {}

    def rename(factor: str) -> Index:
        whole = Expr({(factor,): 1})
        if whole.names <= givens[0].keys():
            if factor not in renamed:
                values = tuple(substitute(whole, given) for given in givens)
                renamed[factor] = sizes.setdefault(values, variable(f"n{len(sizes)}"))
            return renamed[factor]
        if isinstance(factor, Call):
            operands = (map_factors(side, rename) for side in (factor.left, factor.right))
            return FUNCTIONS[factor.function](*operands)
        return loops[factor]

    change = cache(partial(map_factors, replace=rename))

    kernel.sizes = ()
    work, kernel.work = kernel.work, None
    for op in kernel.walk():
        if isinstance(op, Op):
            op.map_expressions(change)
    kernel.work = None if work is None else map_factors(work, rename)
    kernel.sizes = tuple(sizes.values())
    for number, call in enumerate(calls):
        call.sizes = tuple(values[number] for values in sizes)


def _by_loops(index: Index, loops: set[str]) -> dict[Monomial, Index]:
    """Returns the coefficient of each product of loop variables, the constant term's first."""
    found: dict[Monomial, Index] = {(): 0}
    for monomial, scale in terms(index).items():
        moving = tuple(f for f in monomial if not Expr({(f,): 1}).names.isdisjoint(loops))
        fixed = tuple(factor for factor in monomial if factor not in moving)
        found[moving] = found.get(moving, 0) + from_terms({fixed: scale})
    return dict(sorted(found.items()))


def _map_numbers(kernel: loop.Kernel, change: Callable[[Monomial, Index], Index]) -> None:
    """Replaces each number by `change` of the loop variables that it multiplies, and of itself."""
    loops = set(bound_names(kernel))

    def changed(index: Index) -> Index:
        parts = _by_loops(index, loops).items()
        return sum(change(moving, number) * from_terms({moving: 1}) for moving, number in parts)

    kernel.grid = tuple((name, changed(extent)) for name, extent in kernel.grid)
    for op in kernel.body.walk():
        if isinstance(op, loop.Nest):
            op.loops = tuple((name, changed(extent)) for name, extent in op.loops)
        elif isinstance(op, Op):
            for name in (name for name in _INDEX_PARAMS if name in op.properties):
                value = getattr(op, name)
                setattr(op, name, tuple(map(changed, value)) if name == "when" else changed(value))


def take_numbers(kernel: loop.Kernel) -> tuple[list[Index], tuple[Index, ...]]:
    """Replaces each of the kernel's numbers by 1, and returns them.

    The second result lists the steps of the innermost loops, which the vectoriser must know.
    """
    last = {nest.loops[-1][0].text for nest in kernel.nests() if nest.loops}
    numbers: list[Index] = []
    steps: list[Index] = []

    def take(moving: Monomial, number: Index) -> Index:
        numbers.append(number)
        if not last.isdisjoint(moving):
            steps.append(number)
        return 1

    _map_numbers(kernel, take)
    return numbers, tuple(steps)


def put_numbers(kernel: loop.Kernel, rows: Sequence[list[Index]]) -> list[Arguments]:
    """Undoes `take_numbers`, so that the kernel serves each of several rows of numbers.

    A number on which the rows differ becomes a size argument. Returns each row's arguments.
    """
    columns = list(zip(*rows, strict=True))
    differing = dict.fromkeys(column for column in columns if len(set(column)) > 1)
    named = {column: f"given.{number}" for number, column in enumerate(differing)}
    numbers = (variable(named[column]) if column in named else column[0] for column in columns)
    _map_numbers(kernel, lambda moving, one: next(numbers))
    return [{name: column[row] for column, name in named.items()} for row in range(len(rows))]
