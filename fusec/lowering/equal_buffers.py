"""Merges two buffers that a kernel fills with the same elements at the same addresses.

A training step saves an activation in a layout that torch states, and goes on to read it. Only once
both have their layouts does it show that the saved copy is the activation over again. Later kernels
can then read the result, and the temporary is neither written nor allocated.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host, loop
from fusec.dialects.index import names
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import calls_by_kernel, launch_of, replace_calls, size_arguments


def _writes(scope: loop.Scope) -> list[loop.Access]:
    return [op for op in scope.walk() if isinstance(op, loop.Store | loop.Flag | loop.Combining)]


def _repeats(kernel: loop.Kernel) -> Iterator[tuple[loop.Access, BlockArgument]]:
    """Yields each write that fills an argument with what another argument has, and that one."""
    counts = Counter(buffer for op in _writes(kernel) for buffer in op.operands[1:])
    for nest in kernel.nests():
        earlier: list[loop.Access] = []
        for op in _writes(nest):
            is_plain = isinstance(op, loop.Store | loop.Reduce) and len(op.operands) == 2
            if not is_plain or op.when or op.is_local or counts[op.buffer] != 1:
                continue
            alike = (x for x in earlier if (type(x), x.properties) == (type(op), op.properties))
            sources = [x.buffer for x in alike if x.operands[0] is op.operands[0]]
            if isinstance(op, loop.Store) and isinstance(load := op.operands[0].owner, loop.Load):
                sources += [load.buffer] * (load.at == op.at and not load.when)
            for source in sources:
                is_other = source is not op.buffer and source.type == op.buffer.type
                if isinstance(source, BlockArgument) and is_other and counts[source] <= 1:
                    yield op, source
            earlier.append(op)


def _is_returned(tensor: SSAValue) -> bool:
    return any(isinstance(use.operation, ReturnOp) for use in tensor.uses)


def _is_written_once(tensor: SSAValue) -> bool:
    """Returns whether one call fills the tensor, which calls then read or which is returned."""
    users = [use.operation for use in tensor.uses]
    if not isinstance(alloc := tensor.owner, host.Alloc) or alloc.zeroed:
        return False
    writers = sum(op.written.count(tensor) for op in users if isinstance(op, host.Call))
    return writers == 1 and all(isinstance(op, host.Call | ReturnOp) for op in users)


def _may_merge(source: SSAValue, copy: SSAValue) -> bool:
    if not (_is_written_once(source) and _is_written_once(copy)):
        return False
    known, needed = ({x for n in spec_of(y).shape for x in names(n)} for y in (source, copy))
    is_alike = spec_of(source).size == spec_of(copy).size and needed <= known
    is_near = source.owner.parent is copy.owner.parent
    return is_alike and is_near and not (_is_returned(source) and _is_returned(copy))


def _merge(source: SSAValue, copy: SSAValue) -> None:
    """Leaves one of the two allocations, at the place of the earlier."""
    kept, dropped = (copy, source) if _is_returned(copy) else (source, copy)
    new, old = kept.owner, dropped.owner
    assert isinstance(new, host.Alloc) and isinstance(old, host.Alloc)
    if old.is_before_in_block(new):
        new.detach()
        Rewriter.insert_op(new, InsertPoint.before(old))
    Rewriter.replace_op(old, [], [kept])


def _erase_write(write: loop.Access, source: BlockArgument) -> int:
    """Erases a write with the argument that it fills, and returns that argument's position."""
    nest, buffer, value = write.parent_op(), write.buffer, write.operands[0]
    assert isinstance(nest, loop.Nest) and isinstance(buffer, BlockArgument)
    Rewriter.erase_op(write)
    if not _writes(nest):
        Rewriter.erase_op(nest)
    elif isinstance(value.owner, loop.Load) and not value.uses:
        Rewriter.erase_op(value.owner)
    buffer.replace_all_uses_with(source)
    position = buffer.index
    source.block.erase_arg(buffer)
    return position


def _merge_one(kernel: loop.Kernel, calls: Sequence[host.Call]) -> bool:
    """Merges one pair of the kernel's buffers, if that suits every call, and says whether."""
    for write, source in _repeats(kernel):
        assert isinstance(write.buffer, BlockArgument)
        places = source.index, write.buffer.index
        pairs = [(call.operands[places[0]], call.operands[places[1]]) for call in calls]
        is_apart = len({x for pair in pairs for x in pair}) == 2 * len(pairs)
        if is_apart and all(_may_merge(*pair) for pair in pairs):
            for pair in pairs:
                _merge(*pair)
            sizes, at = [size_arguments(kernel, x) for x in calls], _erase_write(write, source)
            operands = [[*call.operands[:at], *call.operands[at + 1 :]] for call in calls]
            replace_calls(kernel, calls, zip(operands, sizes, strict=True))
            return True
    return False


@dataclass(frozen=True)
class MergeEqualBuffers(ModulePass):
    """Has kernels that are not yet tiled fill one buffer where they would fill two alike."""

    name = "merge-equal-buffers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel, calls in calls_by_kernel(op).items():
            launches = list(dict.fromkeys(map(launch_of, calls)))
            while kernel.work is None and len(_writes(kernel)) > 1 and _merge_one(kernel, calls):
                calls = [x for each in launches for x in each.calls if x.kernel == kernel.symbol]
