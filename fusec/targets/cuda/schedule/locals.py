"""Finds a place for each of a kernel's locals: registers, shared memory or global memory."""

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index, variable
from fusec.targets.cuda.schedule.block_shape import WIDEST_ACCESS, BlockShape
from fusec.targets.cuda.schedule.nests import item_bytes
from fusec.targets.cuda.schedule.sizes import KernelSizes

SLOT = variable("slot")
"""The index of a point among those that its block works on at a time."""
SHARED_BYTES = 31 << 10
"""The shared memory for locals. The rest of a block's 48 KiB is for reductions."""


class Locals:
    def __init__(
        self, kernel: loop.Kernel, shape: BlockShape, sizes: KernelSizes, alignment: int
    ) -> None:
        self.kernel = kernel
        self.shape = shape
        self.sizes = sizes
        self.alignment = min(alignment, WIDEST_ACCESS)
        self.scratch: list[loop.Local] = []
        """The locals that are not in shared memory. Each block has a slice of them."""
        self.has_long_rows = False
        self._lanes: dict[SSAValue, int] = {}

    def _all(self) -> list[loop.Local]:
        return [op for op in self.kernel.body.ops if isinstance(op, loop.Local)]

    def widen(self, room: int = SHARED_BYTES) -> None:
        """Gives each of a block's points its own part, with neighbouring threads side by side."""
        points = self.shape.points
        for local in self._all():
            each, item = local.size, item_bytes(local.result)
            origin: Index = 0
            most = self._bound(each, room // (points * item))
            self.has_long_rows |= most is None
            # A block of a cluster could not store all over a shared local.
            if most is not None and self.shape.cluster == 1:
                local.size = most * points
                room -= most * points * item
            else:
                self.scratch.append(local)
                local.size, origin = each * points, self.shape.block * each * points
            for op in (use.operation for use in local.result.uses):
                assert isinstance(op, loop.Access)
                inside = op.at * points + SLOT if self.shape.is_columnar else SLOT * each + op.at
                op.at = origin + inside

    def _bound(self, size: Index, limit: int) -> int | None:
        """Returns a constant upper bound on the size, or None if there is none within the limit."""
        if isinstance(size, int):
            return size if size <= limit else None
        powers = (1 << power for power in range(limit.bit_length()))
        return next((power for power in powers if self.sizes.at_most(size, power)), None)

    def new_shared(self, size: Index, dtype: DType, lanes: int = 1) -> SSAValue:
        """Returns a buffer in shared memory, which may be loaded `lanes` elements at a time."""
        local = loop.Local.make((), [loop.buffer_type(dtype)], size=size)
        self.kernel.body.add_op(local)
        self._lanes[local.result] = lanes
        return local.result

    def widest(self, buffer: SSAValue) -> int:
        """Returns how many elements of the buffer one access may move."""
        is_shared = isinstance(buffer.owner, loop.Local) and buffer.owner not in self.scratch
        return self._lanes.get(buffer, 1) if is_shared else self.alignment // item_bytes(buffer)

    def drop_unread(self) -> None:
        """Erases each local whose loads were all served from registers."""
        for local in self._all():
            users = [use.operation for use in local.result.uses]
            if not any(isinstance(op, loop.Load) for op in users):
                for op in (*users, local):
                    Rewriter.erase_op(op)
                self.scratch = [each for each in self.scratch if each is not local]
