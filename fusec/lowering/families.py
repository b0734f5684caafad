"""Makes one kernel of those that differ only in numbers, as those for a list of tensors do.

The numbers are the extents of loops and the coefficients of indices. Those that differ become
arguments. That costs some speed, so it is done only where it saves much compiling, or where the
loop is flat and so loses nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from fusec.dialects import loop
from fusec.dialects.index import Expr, Index, Monomial, from_terms, substitute, terms, variable
from fusec.dialects.op import Op
from fusec.lowering.calls import bound_names, substitute_all
from fusec.lowering.share_kernels import fingerprint

FEWEST_RESHAPED = 5
"""Of kernels with several loops, fewer than this each keep their own extents and strides."""

_INDEX_PARAMS = ("at", "when", "size", "extent")
Arguments = dict[str, Index]


def _by_loops(index: Index, loops: set[str]) -> dict[Monomial, Index]:
    """The coefficient of each product of loop variables, the constant term's first."""
    found: dict[Monomial, Index] = {(): 0}
    for monomial, scale in terms(index).items():
        moving = tuple(f for f in monomial if not Expr({(f,): 1}).names.isdisjoint(loops))
        fixed = tuple(factor for factor in monomial if factor not in moving)
        found[moving] = found.get(moving, 0) + from_terms({fixed: scale})
    return dict(sorted(found.items()))


def _map_numbers(kernel: loop.Kernel, change: Callable[[Monomial, Index], Index]) -> None:
    """`change` is given the loop variables that each number multiplies, and the number."""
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


def _take_numbers(kernel: loop.Kernel) -> tuple[list[Index], tuple[Index, ...]]:
    """Leaves a 1 in the place of each. Gives too the steps of last loops, which vectors need."""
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


def _is_flat(kernel: loop.Kernel) -> bool:
    looping = [nest for nest in kernel.nests() if nest.loops]
    is_one_loop = sum(len(nest.loops) for nest in looping) <= 1
    return is_one_loop or (len(kernel.grid) == 1 and all(n.loops == kernel.grid for n in looping))


def _unify(kernel: loop.Kernel, rows: Sequence[list[Index]]) -> list[Arguments]:
    """Gives the kernel the numbers on which the rows agree, and a name for each other column."""
    columns = list(zip(*rows, strict=True))
    differing = dict.fromkeys(column for column in columns if len(set(column)) > 1)
    named = {column: f"given.{number}" for number, column in enumerate(differing)}
    numbers = (variable(named[column]) if column in named else column[0] for column in columns)
    _map_numbers(kernel, lambda moving, one: next(numbers))
    return [{name: column[row] for column, name in named.items()} for row in range(len(rows))]


def _bound(kernel: loop.Kernel, sizes: Arguments) -> tuple[loop.Kernel, Arguments]:
    """A kernel for one call alone."""
    substitute_all(copy := kernel.clone(), sizes)
    return copy, {}


def share_families(
    calls: Sequence[tuple[loop.Kernel, Arguments]],
) -> list[tuple[loop.Kernel, Arguments]]:
    """For each kernel and its sizes, the one to call in its place, and that one's sizes."""
    if len(calls) == 1 and not calls[0][1]:
        return list(calls)
    counts = Counter(kernel for kernel, _ in calls)
    families: dict[object, dict[loop.Kernel, list[Index]]] = defaultdict(dict)
    for kernel in counts:
        numbers, steps = _take_numbers(kernel)
        families[fingerprint(kernel), steps][kernel] = numbers
    shared: dict[loop.Kernel, tuple[loop.Kernel, Arguments]] = {}
    for family in families.values():
        first, count = next(iter(family)), sum(map(counts.__getitem__, family))
        if count >= (2 if _is_flat(first) else FEWEST_RESHAPED):
            given = _unify(first, list(family.values()))
            shared |= {kernel: (first, each) for kernel, each in zip(family, given, strict=True)}
        else:
            for kernel, numbers in family.items():
                _unify(kernel, [numbers])

    def call(kernel: loop.Kernel, sizes: Arguments) -> tuple[loop.Kernel, Arguments]:
        if kernel not in shared:
            return _bound(kernel, sizes) if sizes or counts[kernel] > 1 else (kernel, {})
        first, given = shared[kernel]
        return first, sizes | {name: substitute(size, sizes) for name, size in given.items()}

    return [call(*each) for each in calls]
