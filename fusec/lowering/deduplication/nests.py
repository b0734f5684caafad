"""Builds the kernels of one launch, and only once for nests that do the same to other tensors."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.fusion import PLAN
from fusec.dialects.graph.accumulations import MultiTensorReduction, PartialSums
from fusec.dialects.graph.movement import Concat, Indexing, Slice
from fusec.dialects.index import Index, variable
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.staging import Staging
from fusec.lowering.coalesce import coalesce_loops
from fusec.lowering.deduplication.canonical import CanonicalForm, Table
from fusec.lowering.deduplication.kernels import merge_similar
from fusec.lowering.deduplication.lifting import Arguments
from fusec.lowering.kernel_builder import KernelBuilder, Places

Buffers = list[SSAValue | Indexing]
"""For each of a kernel's arguments, the tensor, or the gather whose failure it reports."""


def _lift_places(nest: Nest, staging: Staging) -> tuple[Places, Arguments]:
    """Makes arguments of the nest's own row in a multi-tensor reduction, and of its own result."""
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
        for op in stage.backward_slice:
            if isinstance(op, Slice) and op.spec.shape == (1,) and op not in places:
                table = op.operands[0]
                if table.owner not in staging.inlined and table not in written:
                    places[op] = tuple(map(named, op.start))
    return places, sizes


def _nest_form(
    nest: Nest, staging: Staging, in_memory: Collection[SSAValue], places: Places
) -> CanonicalForm:
    """Returns a form that covers all that the nest's kernel depends on."""
    form = CanonicalForm()
    for stage in nest.stages:
        assert stage.source and stage.write
        form.add(*stage.extents.items(), *(axis[stage] for axis in nest.outer))
        form.add(
            stage.index, places.get(stage, stage.write.index), stage.plan.body, stage.plan.local
        )
        form.add(
            form.value(stage.source), form.value(stage.write.tensor), len(stage.backward_slice)
        )
        for op in (stage.op, *stage.backward_slice):
            form.add(form.number(op), op in staging.inlined, places.get(op))
            # Of the many operands of such an op, a stage reads only its source.
            is_piece = op is stage.op and isinstance(op, (Concat, MultiTensorReduction))
            add = form.add_kind if is_piece else form.add_op
            add(op, ignored=(PLAN, "start") if op in places else (PLAN,))
    form.add(*[(staging.layouts.get(x), x in in_memory) for x in form.values])
    return form


def kernels_for(
    nests: Sequence[Nest], staging: Staging, in_memory: Collection[SSAValue]
) -> dict[loop.Kernel, list[tuple[Buffers, Arguments]]]:
    """Returns the distinct kernels that run the nests, and what to call each one with."""

    def build(nest: Nest, places: Places) -> tuple[loop.Kernel, Buffers]:
        builder = KernelBuilder("", nest, staging, in_memory, places)
        coalesce_loops(builder.kernel)
        return builder.kernel, list(builder.buffers)

    table, invocations, buffers = Table[tuple[loop.Kernel, Buffers]](), [], []
    for nest in nests:
        places, sizes = _lift_places(nest, staging)
        form = _nest_form(nest, staging, in_memory, places)
        (kernel, wanted), counterpart = table.share(form, partial(build, nest, places))
        invocations.append((kernel, sizes))
        buffers.append([*map(counterpart, wanted)])
    calls = defaultdict(list)
    for own, (kernel, sizes) in zip(buffers, merge_similar(invocations), strict=True):
        calls[kernel].append((own, sizes))
    return calls
