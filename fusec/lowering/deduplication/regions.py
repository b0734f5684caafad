"""Lowers equal regions, such as those of a model's equal layers, once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.movement import Indexing
from fusec.lowering.deduplication.canonical import CanonicalForm, Table
from fusec.transforms.layout_analysis import Layouts

_REMARKS = ("fuses", "stored")
"""The properties of a region that only the report reads."""


class _Lowered(NamedTuple):
    """The host ops that replaced a region, and the values that replaced its results."""

    ops: list[Operation]
    results: Sequence[SSAValue]
    origins: dict[int, Operation]
    """The op that each location came from, by the location's `id`."""


def _named_by_location(region: FusionRegion) -> list[Operation]:
    """Returns the ops whose locations must be exact, since errors and the report show them."""
    return [*(op for op in region.body.ops if isinstance(op, Check | Indexing)), region]


def _region_form(region: FusionRegion, layouts: Layouts) -> CanonicalForm:
    (form := CanonicalForm()).add_op(region, ignored=_REMARKS)
    form.add(*map(layouts.get, form.values))
    form.add(*map(form.number, walk(region)))
    form.add(*(form.number(op.location) for op in _named_by_location(region)))
    return form


def _record(region: FusionRegion, lower: Callable[[FusionRegion], None]) -> _Lowered:
    block, before, after = region.parent, region.prev_op, region.next_op
    assert block is not None
    watcher = Yield.make(region.results)  # As a user of the results, it learns what replaces them.
    origins = {id(op.location): op for op in (*region.body.ops, *_named_by_location(region))}
    lower(region)
    results, watcher.operands = tuple(watcher.operands), ()
    ops, op = [], block.first_op if before is None else before.next_op
    while op is not None and op is not after:
        ops.append(op)
        op = op.next_op
    return _Lowered(ops, results, origins)


def _replay(
    lowered: _Lowered, counterpart: Callable[[object], Any], region: FusionRegion, layouts: Layouts
) -> None:
    used = [*(x for top in lowered.ops for op in walk(top) for x in op.operands), *lowered.results]
    values = {x: other for x in used if (other := counterpart(x)) is not None}
    copies = [op.clone(values) for op in lowered.ops]
    for top, copy in zip(lowered.ops, copies, strict=True):
        for old, new in zip(walk(top), walk(copy), strict=True):
            new.location = (counterpart(lowered.origins.get(id(old.location))) or region).location
            layouts |= {values[x]: layouts[x] for x in old.results if x in layouts}
    results = [values[x] for x in lowered.results]
    for result, replacement in zip(region.results, results, strict=True):
        replacement.name_hint = result.name_hint
    Rewriter.replace_op(region, copies, results)


class RegionTable:
    """Lowers the regions of one function, and each distinct one only once.

    `lower` replaces a region with host ops. What it does may depend only on the region, and on the
    layouts of the tensors that it uses.
    """

    def __init__(
        self,
        regions: Iterable[FusionRegion],
        layouts: Layouts,
        lower: Callable[[FusionRegion], None],
    ) -> None:
        self._lengths = Counter(len(region.body.ops) for region in regions)
        self._layouts = layouts
        self._lower = lower
        self._table = Table[_Lowered]()

    def lower(self, region: FusionRegion) -> None:
        """Lowers the region, or copies an equal one's host ops, which call the same kernels."""
        if self._lengths[len(region.body.ops)] == 1:  # It has no equal, so it needs no form.
            self._lower(region)
            return
        form = _region_form(region, self._layouts)
        lowered, counterpart = self._table.share(form, partial(_record, region, self._lower))
        if region.parent is not None:
            _replay(lowered, counterpart, region, self._layouts)
