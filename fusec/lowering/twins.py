"""Builds one kernel for nests that do the same to different tensors of the same types."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.graph.accumulations import PartialSums, Pooling
from fusec.dialects.graph.movement import Concat, Indexing, Slice
from fusec.dialects.index import Index, variable
from fusec.dialects.tensors import spec_of
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.staging import Staging
from fusec.lowering.coalesce import coalesce_loops
from fusec.lowering.families import Arguments
from fusec.lowering.kernel_builder import KernelBuilder, Places


class Built(NamedTuple):
    """A nest's kernel, which is its twins' too, and what to call that with."""

    kernel: loop.Kernel
    buffers: list[SSAValue | Indexing]
    sizes: Arguments


def _own_places(nest: Nest, staging: Staging) -> tuple[Places, Arguments]:
    """Each twin has its own row of a pool and its own one of the totals, so those become sizes."""
    places: Places = {}
    sizes: Arguments = {}

    def named(at: Index) -> Index:
        sizes[name := f"own.{len(sizes)}"] = at
        return variable(name)

    read = {access.tensor for stage in nest.stages for access in stage.reads}
    written = {stage.write.tensor for stage in nest.stages if stage.write}
    for stage in nest.stages:
        if isinstance(stage.op, PartialSums) and stage.op.result not in read:
            assert stage.write and stage.write.index
            places[stage] = named(stage.write.index[0]), 0
        for op in stage.cone:
            if isinstance(op, Slice) and op.spec.shape == (1,) and op not in places:
                table = op.operands[0]
                if table.owner not in staging.inlined and table not in written:
                    places[op] = tuple(map(named, op.start))
    return places, sizes


def _signature(
    nest: Nest, staging: Staging, in_memory: Collection[SSAValue], places: Places
) -> tuple[object, list[Any]]:
    """All that the nest's kernel depends on, and the values and ops that its numbers stand for."""
    numbers: dict[object, int] = defaultdict(count().__next__)
    number = numbers.__getitem__
    parts: list[object] = []
    values: dict[SSAValue, None] = {}
    for stage in nest.stages:
        assert stage.source and stage.write
        ends = stage.source, stage.write.tensor
        loops = *stage.extents.items(), *(axis[stage] for axis in nest.outer)
        written = places.get(stage, stage.write.index)
        parts.append((loops, stage.index, written, *map(number, ends), len(stage.cone)))
        parts.append((stage.plan.body, stage.plan.local))
        values.update(dict.fromkeys(ends))
        for op in (stage.op, *stage.cone):
            # Of the many operands of such an op, a stage reads only its source.
            is_piece = op is stage.op and isinstance(op, (Concat, Pooling))
            touched = () if is_piece else (*op.operands, *op.results)
            params: object = places[op] if op in places else (*op.properties.items(),)
            kind = type(op), op in staging.inlined, params
            parts.append((kind, number(op), *map(number, touched)))
            values.update(dict.fromkeys(touched))
    parts += [(spec_of(x), staging.layouts.get(x), x in in_memory) for x in values]
    return tuple(parts), list(numbers)


def build_kernels(
    nests: Sequence[Nest], staging: Staging, in_memory: Collection[SSAValue]
) -> list[Built]:
    known: dict[object, tuple[loop.Kernel, list[int]]] = {}
    built = []
    for nest in nests:
        places, sizes = _own_places(nest, staging)
        signature, numbered = _signature(nest, staging, in_memory, places)
        if (twin := known.get(signature)) is None:
            builder = KernelBuilder("", nest, staging, in_memory, places)
            coalesce_loops(builder.kernel)
            twin = known[signature] = builder.kernel, [*map(numbered.index, builder.buffers)]
        built.append(Built(twin[0], [numbered[position] for position in twin[1]], sizes))
    return built
