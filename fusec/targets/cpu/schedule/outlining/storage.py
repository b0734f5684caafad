"""Gives the host's tensors buffers in an outlined kernel.

The host passes on addresses. In a kernel, a tensor that a loop carries has one buffer throughout,
and a step that yields another has to *move* it there. A few elements are copied, which costs
nothing once they are in registers. More stay where they are, and the two buffers are swapped.
"""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host, loop
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index, maximum, names, variable
from fusec.dialects.scalar import Scalar, ScalarBuilder, describe
from fusec.dialects.tensors import dense_strides, spec_of

MOST_COPIED = 4
"""The most elements that are moved one by one."""
_ELEMENT = variable("e.0")


def load(scalars: ScalarBuilder, buffer: SSAValue, at: Index = 0) -> Scalar:
    op = loop.Load.make([buffer], [loop.element_of(buffer).scalar_type], at=at)
    return scalars.wrap(scalars.insert(op).result)


def store(value: Scalar, buffer: SSAValue, at: Index = 0) -> None:
    value.builder.insert(loop.Store.make([value.value, buffer], at=at))


def is_copied(size: Index) -> bool:
    return isinstance(size, int) and 0 < size <= MOST_COPIED


def fill(scalars: ScalarBuilder, buffer: SSAValue, size: Index, source: SSAValue | None) -> None:
    """Copies a buffer's elements from another, or else clears them."""
    places: Sequence[Index] = range(size) if isinstance(size, int) and is_copied(size) else ()
    if not places:
        nest = loop.Nest.make(loops=((_ELEMENT, size),), vector=_ELEMENT)
        scalars, places = ScalarBuilder(scalars.insert(nest).body), [_ELEMENT]
    for at in places:
        dtype = loop.element_of(buffer)
        store(
            scalars.constant(0, dtype) if source is None else load(scalars, source, at), buffer, at
        )


def _is_accessed_by_vectors(buffer: SSAValue) -> bool:
    for op in (use.operation for use in buffer.uses):
        if not isinstance(op, loop.Access):
            return True
        is_vectorized = isinstance(nest := op.parent_op(), loop.Nest) and nest.vector is not None
        value = (*op.results, *op.operands)[0]
        if (is_vectorized and names(op.at)) or describe(value.type)[1] > 1:
            return True
    return False


class Storage:
    def __init__(self, kernel: loop.Kernel, has_grid: bool) -> None:
        self.kernel, self.has_grid = kernel, has_grid
        self.buffers: dict[SSAValue, SSAValue] = {}
        self.operands: list[SSAValue] = []
        """The host's tensor for each of the kernel's arguments."""
        self.shadowed: dict[SSAValue, BlockArgument] = {}
        """For each local that stands in for an argument of one element, that argument."""
        self.swapped: dict[Attribute, set[SSAValue]] = defaultdict(set)
        self.moved: set[SSAValue] = set()

    def argument(self, tensor: SSAValue) -> BlockArgument:
        self.operands.append(tensor)
        added = loop.add_buffer(self.kernel.body, spec_of(tensor).dtype)
        assert isinstance(added, BlockArgument)
        return added

    def local(self, size: Index, dtype: DType) -> SSAValue:
        op = loop.Local.make((), [loop.buffer_type(dtype)], size=size)
        Rewriter.insert_op(op, InsertPoint.at_start(self.kernel.body))
        return op.result

    def own_locals(self) -> list[SSAValue]:
        """Returns the locals so far, but for those that stand in for arguments."""
        made = (op.result for op in self.kernel.body.ops if isinstance(op, loop.Local))
        return [x for x in made if x not in self.shadowed]

    def __getitem__(self, tensor: SSAValue) -> SSAValue:
        """Returns a tensor's buffer. One that has none yet is the host's."""
        if tensor not in self.buffers:
            self.buffers[tensor] = given = self.argument(tensor)
            if (spec := spec_of(tensor)).size == 1 and not self.has_grid:
                self.buffers[tensor] = local = self.local(1, spec.dtype)
                self.shadowed[local] = given
        return self.buffers[tensor]

    def tensor_of(self, buffer: SSAValue) -> SSAValue | None:
        """Returns the host's tensor that a buffer starts as, if any."""
        buffer = self.shadowed.get(buffer, buffer)
        return self.operands[buffer.index] if isinstance(buffer, BlockArgument) else None

    def move(
        self, scalars: ScalarBuilder, tensors: Sequence[SSAValue], targets: Sequence[SSAValue]
    ) -> None:
        """Moves the tensors to these buffers, all at once."""
        moves = [(x, to) for x, to in zip(tensors, targets, strict=True) if self[x] is not to]
        self.moved.update(to for _, to in moves)
        loaded: list[tuple[Scalar, SSAValue, int]] = []
        holders: dict[SSAValue, SSAValue] = {}
        for tensor, target in moves:
            if isinstance(size := spec_of(tensor).size, int) and is_copied(size):
                loaded += [(load(scalars, self[tensor], at), target, at) for at in range(size)]
            else:
                holders[target] = self[tensor]
                self.swapped[tensor.type] |= {self[tensor], target}
                self.moved.add(self[tensor])
        for value, target, at in loaded:
            store(value, target, at)
        for target in list(holders):
            if (source := holders.pop(target)) is not target:
                scalars.insert(loop.Swap.make([source, target]))
                holders = {to: source if x is target else x for to, x in holders.items()}

    def export(self, scalars: ScalarBuilder, value: SSAValue, made: list[Operation]) -> SSAValue:
        """Returns a host's tensor that ends with this one's elements. `made` gains any new op."""
        buffer, spec = self[value], spec_of(value)
        is_swapped = any(buffer in group for group in self.swapped.values())
        if (tensor := self.tensor_of(buffer)) is not None and not is_swapped:
            return tensor
        owner = value.owner
        strides = owner.strides if isinstance(owner, host.Alloc) else dense_strides(spec.shape)
        made.append(alloc := host.Alloc.make((), [value.type], strides=strides))
        fill(scalars, self.argument(alloc.result), spec.size, buffer)
        return alloc.result

    def finish(self) -> None:
        """Connects the shadows to their arguments, and settles each local's size and kind."""
        body, written = self.kernel.body, loop.written_buffers(self.kernel)
        locals_ = [op for op in body.ops if isinstance(op, loop.Local)]
        first = locals_[-1].next_op if locals_ else None
        for local, given in self.shadowed.items():
            fill(ScalarBuilder(body, first), local, 1, given)
            if local in written:
                fill(ScalarBuilder(body), given, 1, local)
        for group in self.swapped.values():
            sharing = [op for op in locals_ if op.result in group]
            for op in sharing[1:]:
                sharing[0].size = maximum(sharing[0].size, op.size)
            for op in sharing[1:]:
                op.size = sharing[0].size
        for op in locals_:
            is_few = isinstance(op.size, int) and 0 < op.size <= loop.MOST_SCALARS
            op.scalar = is_few and not _is_accessed_by_vectors(op.result)
            if op.result.first_use is None:
                Rewriter.erase_op(op)
