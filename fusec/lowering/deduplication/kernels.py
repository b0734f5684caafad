"""Merges kernels of loops: those of one launch before they are tiled, and all of them after."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.index import Index, substitute
from fusec.lowering.calls import calls_by_kernel, substitute_all
from fusec.lowering.deduplication.canonical import Table, kernel_form
from fusec.lowering.deduplication.lifting import Arguments, lift_sizes, put_numbers, take_numbers

FEWEST_GENERALIZED = 5
"""With fewer calls than this, kernels of several loops each keep their own extents and strides."""

Invocation = tuple[loop.Kernel, Arguments]


def _is_flat(kernel: loop.Kernel) -> bool:
    looping = [nest for nest in kernel.nests() if nest.loops]
    is_one_loop = sum(len(nest.loops) for nest in looping) <= 1
    return is_one_loop or (len(kernel.grid) == 1 and all(n.loops == kernel.grid for n in looping))


def _specialized(kernel: loop.Kernel, sizes: Arguments) -> Invocation:
    """Returns a copy of the kernel for one call alone."""
    substitute_all(copy := kernel.clone(), sizes)
    return copy, {}


def merge_similar(calls: Sequence[Invocation]) -> list[Invocation]:
    """Returns what to call in place of each of a launch's kernels, which are not yet tiled.

    Kernels that differ only in numbers, as those for a list of tensors do, become one that takes
    those as arguments. That costs some speed, so it is done only where it saves much compiling, or
    where the loop is flat and so loses nothing.
    """
    if len(calls) == 1 and not calls[0][1]:
        return list(calls)
    counts = Counter(kernel for kernel, _ in calls)
    groups = Table[dict[loop.Kernel, list[Index]]]()
    for kernel in counts:
        numbers, steps = take_numbers(kernel)
        has_dots = any(isinstance(op, loop.Reduce) and op.dot for op in kernel.walk())
        # A dot instruction needs to know which terms lie together.
        (form := kernel_form(kernel)).add(tuple(numbers) if has_dots else steps)
        groups.share(form, dict)[0][kernel] = numbers
    merged: dict[loop.Kernel, Invocation] = {}
    for group in groups:
        first, count = next(iter(group)), sum(map(counts.__getitem__, group))
        if count >= (2 if _is_flat(first) else FEWEST_GENERALIZED):
            given = put_numbers(first, list(group.values()))
            merged |= {kernel: (first, each) for kernel, each in zip(group, given, strict=True)}
        else:
            for kernel, numbers in group.items():
                put_numbers(kernel, [numbers])

    def call(kernel: loop.Kernel, sizes: Arguments) -> Invocation:
        if kernel not in merged:
            return _specialized(kernel, sizes) if sizes or counts[kernel] > 1 else (kernel, {})
        first, given = merged[kernel]
        return first, sizes | {name: substitute(size, sizes) for name, size in given.items()}

    return [call(*each) for each in calls]


@dataclass(frozen=True)
class ShareKernels(ModulePass):
    """Makes calls of equal kernels call the same one."""

    name = "share-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        symbols = Table[str]()
        for kernel, calls in calls_by_kernel(op).items():
            lift_sizes(kernel, calls)
            symbol, _ = symbols.share(kernel_form(kernel), partial(str, kernel.symbol))
            if symbol != kernel.symbol:
                Rewriter.erase_op(kernel)
                for call in calls:
                    call.kernel = symbol
