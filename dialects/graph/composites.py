"""Array functions that are defined by a decomposition into other ops."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

from xdsl.dialects.builtin import NameLoc, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.dtypes import BF16, F64, I8, I32, I64, U8, DType
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp, require_kind
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.dialects.graph.complex import Complex, Imag, Real
from fusec.dialects.graph.contraction import BLOCKED, Contract
from fusec.dialects.graph.movement import Sample, Transpose
from fusec.dialects.graph.moves import picked, swapped
from fusec.dialects.graph.reductions import OverAxes
from fusec.dialects.index import Expr, exact_quotient, maximum, product
from fusec.dialects.op import FLAG, INTEGER, INTEGERS, any_number, optional, param
from fusec.dialects.tensors import Spec, broadcast_shapes, normalize_axes, spec_of, tensor_type

LONGEST_CACHED_ROW = 1 << 18


class Composite(GraphOp):
    """An op whose only meaning is its decomposition, which may use other composites."""

    is_primitive = False

    @property
    def holds_control_flow(self) -> bool:
        """Whether the decomposition has loops or branches, and so cannot lie in one region.

        They may bind no size, since its name could be taken.
        """
        return False

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        """Returns the types that the decomposition gives. A subclass may have its own rule."""
        block = Block(arg_types=map(tensor_type, operands))
        builder = GraphBuilder(block.add_op)
        return [each.spec for each in self.decompose(*(Tensor(builder, x) for x in block.args))]

    def expand(
        self, insert: Callable[[Operation], object], known: dict[object, GraphOp] | None = None
    ) -> list[SSAValue]:
        """Builds the decomposition, whose ops name this composite in their locations.

        The products of an op on bf16 may flush subnormals. Those of values cast to f32 never do.
        """
        is_bf16 = all(x.dtype is BF16 for x in self.operand_specs[:2])

        def insert_marked(op: Operation) -> None:
            if is_bf16 and isinstance(op, Contract):
                op.flushes = True
            insert(op)

        builder = GraphBuilder(insert_marked, NameLoc(StringAttr(self.name), self.location), known)
        results = self.decompose(*(Tensor(builder, operand) for operand in self.operands))
        return [result.value for result in results]


class Flip(Composite):
    """Reverses `axes`."""

    name = "graph.flip"
    axes = param(INTEGERS)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        normalize_axes(self.axes, operands[0].rank)
        return operands

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,) = operands
        flipped = normalize_axes(self.axes, x.rank)
        steps = [-1 if axis in flipped else 1 for axis in range(x.rank)]
        start = [size - 1 if step < 0 else 0 for size, step in zip(x.shape, steps, strict=True)]
        return [x.slice(start, x.shape, steps)]


class AddN(Composite):
    """The sum of the operands, added from left to right."""

    name = "graph.add_n"
    arity = any_number(1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.ARITHMETIC, *operands)
        return [Spec(broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        total = functools.reduce(operator.add, (x.widen() for x in operands))
        return [total.cast(self.spec.dtype)]


class Mean(OverAxes, Composite):
    """The mean."""

    name = "graph.mean"
    kinds = ew.INEXACT

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        total = operands[0].widen().sum(self.reduced_axes, self.keepdims)
        return [(total / self.count).cast(self.spec.dtype)]


def fastest_axis(value: SSAValue, depth: int = 8) -> int:
    """Guesses the innermost axis in memory, such as a convolution's transposed channels."""
    op, shape = value.owner, spec_of(value).shape
    if depth and isinstance(op, Transpose):
        return op.permutation.index(fastest_axis(op.operands[0], depth - 1))
    if depth and isinstance(op, ew.Elementwise):
        for operand in (x for x in op.operands if spec_of(x).shape == shape):
            return fastest_axis(operand, depth - 1)
    return len(shape) - 1


class Var(OverAxes, Composite):
    """The variance: squared deviations from the mean, summed, over `count - ddof`."""

    name = "graph.var"
    kinds = ew.FLOATS
    ddof = param(INTEGER, 0)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x = operands[0].widen()
        squares = self._in_one_pass(x) if self._prefers_one_pass(x) else self._in_two_passes(x)
        divisor = maximum(self.count - self.ddof, 0) if self.ddof else self.count
        return [(squares / divisor).cast(self.spec.dtype)]

    def _prefers_one_pass(self, x: Tensor) -> bool:
        """Returns whether to avoid a second pass, which is cheap only over a row in cache."""
        if x.dtype is F64 or self.count in (0, 1):
            return False
        axes = self.reduced_axes
        is_long = isinstance(self.count, Expr) or self.count > LONGEST_CACHED_ROW
        has_one_row = product(self.drop_reduced(x.shape, 1)) == 1
        return is_long if has_one_row else fastest_axis(x.value) not in axes

    def _in_two_passes(self, x: Tensor) -> Tensor:
        deviation = x - x.reduce(Mean, self.reduced_axes, keepdims=True)
        return (deviation * deviation).sum(self.reduced_axes, self.keepdims)

    def _in_one_pass(self, x: Tensor) -> Tensor:
        """Returns the sum of squared deviations, from data shifted by its first element, in f64.

        No element is more than sqrt(count) standard deviations from the mean, so the subtraction
        cancels at most log2(count) of f64's 29 spare bits, and then only for a lone outlier.
        """
        axes = self.reduced_axes
        first = x.apply(Sample, axes=tuple(axes))
        offset = x.cast(F64) - first.cast(F64)
        total, squares = (
            terms.apply(reductions.Sum, axes=axes, keepdims=self.keepdims, plain=True)
            for terms in (offset, offset * offset)
        )
        return (squares - total * total / self.count).apply(ew.Maximum, 0)


class ArgExtreme(OverAxes, Composite):
    kinds = ew.ANY
    needs_elements = True
    extreme: ClassVar[type[GraphOp]]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [Spec(super().infer(*operands)[0].shape, I64)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        is_short = isinstance(self.count, int) and self.count <= I32.limits[1]
        return [self.search(operands[0], I32 if is_short else I64)]

    def search(self, x: Tensor, dtype: DType) -> Tensor:
        """Returns the extreme's position, searching with indices of a type that holds the count."""
        axes = self.reduced_axes
        is_best = x.equals(x.reduce(self.extreme, axes, keepdims=True))
        if x.dtype.is_float:
            is_best = is_best | x.apply(ew.IsNan)
        position = x.builder.fill(0, dtype)
        for axis in axes:
            position = position * x.shape[axis] + x.positions(axis, dtype)
        first = select(is_best, position, self.count).reduce(reductions.Min, axes, self.keepdims)
        return first.cast(I64)


class ArgMax(ArgExtreme):
    """The position of the first greatest element, or of the first NaN, in row-major order."""

    name = "graph.argmax"
    extreme = reductions.Max


class ArgMin(ArgExtreme):
    """The position of the first least element, or of the first NaN, in row-major order."""

    name = "graph.argmin"
    extreme = reductions.Min


class MatMul(Composite):
    """The matrix product over the last two axes. The other axes broadcast.

    `blocked` and `flushes` are passed on to `graph.contract`.
    """

    name = "graph.matmul"
    arity = 2
    has_library_routine = True
    blocked = optional(BLOCKED)
    flushes = param(FLAG, False)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        a, b = operands
        require_kind(ew.ARITHMETIC, a, b)
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise FusecValueError(f"cannot multiply {a} by {b}")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return [Spec((*batch, a.shape[-2], b.shape[-1]), a.dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        a, b = operands
        if a.dtype.is_complex:
            (p, q), (r, s) = ((x.apply(Real), x.apply(Imag)) for x in operands)
            times = functools.partial(a.builder.op, MatMul)
            return [(times(p, r) - times(q, s)).apply(Complex, times(p, s) + times(q, r))]
        ones = (1,) * self.spec.rank
        rows = a.widen().reshape((*ones[a.rank :], *a.shape[:-1], 1, a.shape[-1]))
        columns = swapped(b.widen())
        columns = columns.reshape((*ones[b.rank :], *b.shape[:-2], 1, *columns.shape[-2:]))
        return [rows.apply(Contract, columns, axes=(-1,), **self.stated).cast(a.dtype)]


def _in_a_byte(bits: int) -> int:
    if bits not in (2, 4):
        raise FusecError(f"'bits' must be 2 or 4, not {bits}")
    return 8 // bits


class Pack(Composite):
    """The low 2 or 4 `bits` of 8-bit integers, joined in `ui8` as `graph.unpack` reads them."""

    name = "graph.pack"
    bits = param(INTEGER, 4)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (x,), count = operands, _in_a_byte(self.bits)
        length = exact_quotient(x.shape[-1], count) if x.rank else None
        if x.dtype not in (I8, U8) or length is None:
            raise FusecError(f"takes i8 or ui8 elements in rows of a multiple of {count}, got {x}")
        return [Spec((*x.shape[:-1], length), U8)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        count, mask = _in_a_byte(self.bits), (1 << self.bits) - 1
        runs = operands[0].reshape((*self.spec.shape, count))
        fields = (picked(runs, -1, n).cast(U8) & mask for n in range(count))
        placed = (x << n * self.bits if n else x for n, x in enumerate(fields))
        return [functools.reduce(operator.or_, placed)]


class Unpack(Composite):
    """The integers of 2 or 4 `bits` in each `ui8`, lowest first, along a longer last axis.

    They come as `i8` if they are `signed`, and otherwise as `ui8`.
    """

    name = "graph.unpack"
    bits = param(INTEGER, 4)
    signed = param(FLAG, False)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (x,) = operands
        if x.dtype is not U8 or not x.rank:
            raise FusecError(f"takes ui8 elements along at least one axis, got {x}")
        shape = (*x.shape[:-1], x.shape[-1] * _in_a_byte(self.bits))
        return [Spec(shape, I8 if self.signed else U8)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,) = operands
        above = 8 - self.bits - x.builder.iota(8 // self.bits, U8) * self.bits
        at_top = (x.reshape((*x.shape, 1)) << above).cast(self.spec.dtype)
        return [(at_top >> 8 - self.bits).reshape(self.spec.shape)]


OPS = (Flip, AddN, Mean, Var, ArgMax, ArgMin, MatMul, Pack, Unpack)
