"""Reads and computes deferred parameters, in an order that keeps the peak of memory low.

The largest go first, while there is still room for a weight beside its packed copy.
"""

from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from xdsl.ir import Operation

from fusec.costs import NEGLIGIBLE
from fusec.dialects.graph.base import concrete
from fusec.dialects.graph.parameters import BoundName, Origin, Parameter, parameters_in
from fusec.dialects.tensors import Spec
from fusec.runtime.cpu.threads import thread_count
from fusec.transforms.constants import Derived


def _bytes(spec: Spec) -> int:
    return concrete([spec.nbytes])[0]


@dataclass
class _Group:
    """The parameters that are made from one source, which is then read only once."""

    source: BoundName | None
    size: int
    members: list[Parameter] = field(default_factory=list)

    def load(self) -> None:
        # Whatever reads a deferred value finds it again for as long as it is held.
        held, self.source = None if self.source is None else self.source.array, None
        for op in self.members:
            is_derived = isinstance(op.origin.reread, Derived)
            op.rebind(op.array, Origin(op.origin.identity) if is_derived else op.origin)
        del held


def _largest_source(op: Parameter) -> tuple[BoundName, int]:
    if isinstance(derive := op.origin.reread, Derived) and not derive.is_done and derive.inputs:
        specs = derive.derivation.inputs
        key = max(specs, key=lambda each: _bytes(specs[each]))
        return derive.inputs[key], _bytes(specs[key])
    return op.bound, _bytes(op.spec)


def _groups(root: Operation) -> list[_Group]:
    groups: dict[Hashable, _Group] = {}
    for op in (op for op in parameters_in(root) if op.is_deferred):
        source, size = _largest_source(op)
        groups.setdefault(source.origin.identity, _Group(source, size)).members.append(op)
    return sorted(groups.values(), key=lambda group: -group.size)


def _batches(groups: list[_Group]) -> Iterator[list[_Group]]:
    """Yields groups to load at once, whose sources are negligible beside all of them."""
    most, batch, size = sum(group.size for group in groups) // NEGLIGIBLE, list[_Group](), 0
    for group in groups:
        if batch and size + group.size > most:
            yield batch
            batch, size = [], 0
        batch.append(group)
        size += group.size
    yield batch


def load_parameters(root: Operation) -> None:
    """Gives each deferred parameter its array."""
    if groups := _groups(root):
        with ThreadPoolExecutor(thread_count()) as pool:
            for batch in _batches(groups):
                list(pool.map(_Group.load, batch))
