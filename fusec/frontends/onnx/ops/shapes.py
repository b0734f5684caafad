"""Ops that rearrange a tensor by its shape, or by lists of sizes."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, replaced, tiled
from fusec.dialects.graph.padding import continued, extended
from fusec.dialects.graph.positions import from_the_front
from fusec.dialects.index import Expr, Index, ceildiv, exact_quotient, product
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import broadcast_shapes, normalize_axes
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import Integers, axis_of, converts
from fusec.frontends.onnx.statics import Unknown

ENDLESS = (1 << 31) - 1
"""The least bound of a slice that exporters use to mean "to the end"."""


def _sizes_from_data(c: Context, x: Tensor, given: list[Index], allows_zero: bool) -> list[Index]:
    """Names the sizes of a reshape, of which those from data may turn out to be 0 or -1."""
    solver, sizes = c.sizes, list(given)
    open_axes = [a for a, n in enumerate(given) if solver.is_bound(n) and not solver.proves(n)]
    for axis in open_axes:
        flow.require(c.builder, given[axis] + 1, "a size cannot be less than -1")
        magnitude = solver.named(solver.maximum(given[axis], -given[axis]))
        is_copied = axis < x.rank and not allows_zero
        copied = solver.if_negative(magnitude - 1, x.shape[axis], magnitude) if is_copied else None
        sizes[axis] = magnitude if copied is None else solver.named(copied)
    flags = [solver.named(solver.if_negative(given[axis], 1, 0)) for axis in open_axes]
    c.require(1 - given.count(-1) - sum(flags), "only one size may be -1")
    if -1 not in given:
        c.require(product(sizes) - sum(flags), "a size of -1 cannot be worked out beside one of 0")
        rest = solver.named(x.spec.size // product(sizes))
        for axis, is_inferred in zip(open_axes, flags, strict=True):
            sizes[axis] = solver.named(sizes[axis] + is_inferred * (rest - sizes[axis]))
    return sizes


@converts("Reshape")
def reshape(c: Context, x: Tensor, shape: Integers = (), *, allowzero: int = 0) -> Tensor:
    sizes = c.offsets(shape)
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(sizes)]
    if any(c.sizes.is_bound(n) and not c.sizes.proves(n) for n in sizes):
        sizes = _sizes_from_data(c, x, sizes, bool(allowzero))
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = c.sizes.divide(x.spec.size, -product(sizes))
    if (total := product(sizes)) != x.spec.size and c.sizes.is_local(x.spec.size - total):
        flow.require_equal(c.builder, x.spec.size, total, "the new shape does not fit the elements")
        x = narrowed(x.reshape([x.spec.size]), 0, 0, total)
    c.sizes.unify(x.spec.size, total)
    return x.reshape(sizes)


@converts("Flatten")
def flatten(c: Context, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else axis_of(x, axis)
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(c: Context, x: Tensor, axes: Integers | None = None) -> Tensor:
    dropped = normalize_axes(() if axes is None else c.integers(axes), x.rank)
    if not dropped:  # onnxruntime takes an empty list to be a missing one.
        dropped = tuple(a for a, n in enumerate(x.shape) if c.sizes.guess_one(n))
    for axis in dropped:
        c.sizes.unify(x.shape[axis], 1)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(c: Context, x: Tensor, axes: Integers) -> Tensor:
    added, shape = c.integers(axes), list(x.shape)
    for axis in sorted(normalize_axes(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converts("Transpose")
def transpose(c: Context, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(c: Context, x: Tensor, shape: Tensor) -> Tensor:
    x, wanted = c.aligned(x, c.builder.fill(False, BOOL, tuple(c.indices(shape))))
    return x.broadcast_to(broadcast_shapes(x.shape, wanted.shape))


@converts("Tile")
def tile(c: Context, x: Tensor, repeats: Tensor) -> Tensor:
    if len(counts := c.indices(repeats)) != x.rank:
        raise FusecError(f"{x.spec} needs {x.rank} repeats, got {len(counts)}")
    return tiled(x, counts)


@converts("Concat")
def concat(c: Context, *parts: Tensor, axis: int) -> Tensor:
    axis = axis_of(parts[0], axis)
    for part in parts[1:]:
        c.sizes.match(replaced(parts[0].shape, axis), replaced(part.shape, axis))
    first, *rest = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return first.apply(Concat, *rest, axis=axis) if rest else first


def cut(c: Context, x: Tensor, axis: int, lengths: Sequence[Index]) -> list[Tensor]:
    *starts, total = accumulate(lengths, initial=0)
    c.sizes.unify(total, x.shape[axis])
    if total != x.shape[axis] and not c.sizes.is_local(total - x.shape[axis]):
        raise FusecError(f"parts of {list(lengths)} do not make up axis {axis} of {x.spec}")
    return [narrowed(x, axis, start, n) for start, n in zip(starts, lengths, strict=True)]


@converts("Split")
def split(
    c: Context, x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    axis, count = axis_of(x, axis), num_outputs or c.output_count
    if split is not None:
        return cut(c, x, axis, c.indices(split))
    if count != c.output_count:
        raise FusecError(f"num_outputs is {count}, but it has {c.output_count} outputs")
    total = x.shape[axis]
    each = ceildiv(total, count) if num_outputs else c.sizes.divide(total, count)
    if exact_quotient(total, count) is not None:
        return cut(c, x, axis, [each] * count)
    ends = [c.sizes.minimum(each * number, total) for number in range(count)] + [total]
    return cut(c, x, axis, [end - start for start, end in pairwise(ends)])


def _bound(c: Context, at: Index, size: Index, low: int, high: Index) -> Index:
    """Returns a slice's start or end, counted from the front and clamped."""
    if isinstance(size, Expr) and isinstance(at, int) and abs(at) >= ENDLESS:
        return high if at > 0 else low
    if c.sizes.is_bound(at, size):
        at = c.sizes.minimum(c.sizes.maximum(c.sizes.if_negative(at, size, 0) + at, low), high)
        return c.sizes.named(at) if low == 0 and high == size else c.sizes.named(at + 1) - 1
    if isinstance(at, Expr):
        # These are rarely meant to be clamped, and the slice checks that they need not be.
        if max(at.terms.values()) < 0:
            at = at + size if c.sizes.holds(-1 - at, is_usual=True) else at
        elif not c.sizes.holds(at, is_usual=True):
            at = at + size
        at = at if c.sizes.holds(at - low, is_usual=True) else low
        return at if c.sizes.holds(high - at, is_usual=True) else high
    if at in (0, -1) or (at == 1 and high == size):
        return at + size if at < 0 else at  # Only an empty axis lacks these.
    return c.sizes.maximum(at + size, low) if at < 0 else c.sizes.minimum(at, high)


def _sliced_by_data(
    c: Context, x: Tensor, axis: int, start: Tensor, end: Tensor, step: Tensor
) -> Tensor:
    """Slices one axis, with bounds that kernels work out, as they depend on the step's sign."""
    length, is_backward, by = start.like(x.shape[axis]), step < 0, c.scalar(step)
    end = select(is_backward & (end.equals(ENDLESS) | end.equals(MAX_INTEGER)), -MAX_INTEGER, end)
    high, step = length - is_backward.cast(I64), clipped(step, -1 - length, length + 1)
    first = clipped(from_the_front(start, x.shape[axis]), 0, high)
    last = clipped(from_the_front(end, x.shape[axis]), high - length, high)
    if not isinstance(by, int):
        c.check(~step.equals(0), "a step cannot be 0")
    distance = select(is_backward, first - last, last - first).apply(ew.Maximum, 0)
    count = flow.size_from((distance + abs(step) - 1).apply(ew.FloorDiv, abs(step)))
    stride = max(by, -ENDLESS) if isinstance(by, int) else flow.step_from(step)
    return narrowed(x, axis, flow.size_from(first.apply(ew.Maximum, 0)), count, stride)


@converts("Slice")
def slice_(
    c: Context,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    count = len(c.integer_items(starts))
    chosen = normalize_axes(c.integers(axes) if axes else range(count), x.rank)
    lists = starts, ends, steps or [1] * count
    start: list[Index] = [0] * x.rank
    size, step = list(x.shape), [1] * x.rank
    for axis, *items in zip(chosen, *map(c.integer_items, lists), strict=True):
        if (by := items[2]) == 0:
            raise FusecError("a step cannot be 0")
        if not isinstance(by, int) or (by < 0 and isinstance(items[1], Unknown)):
            if x.shape[axis] != 0:
                x = _sliced_by_data(c, x, axis, *map(c.element, items))
                size[axis] = x.shape[axis]
            continue
        (first, last), length = c.offsets(items[:2]), x.shape[axis]
        if by < 0 and last in (ENDLESS, MAX_INTEGER):  # onnxruntime takes these to mean "all".
            last = -MAX_INTEGER
        high = length if by > 0 else length - 1
        first = _bound(c, first, length, 0, high)
        last = _bound(c, last, length, 0 if by > 0 else -1, high)
        distance = last - first if by > 0 else first - last
        if c.sizes.is_bound(distance):
            distance = c.sizes.named(c.sizes.maximum(distance, 0))
        if length == 0 or not c.sizes.holds(distance, is_usual=True):
            first, distance = 0, 0
        by = max(min(by, ENDLESS), -ENDLESS)
        start[axis], size[axis], step[axis] = first, ceildiv(distance, abs(by)), by
    return x.slice(start, size, step)


def _margin(c: Context, width: Index) -> Index:
    """Returns the padding that a width adds. What it lacks of the width is then cut off."""
    if not c.sizes.is_bound(width) and is_nonnegative(width, {}):
        return width if c.sizes.holds(width, is_usual=True) else 0
    return c.sizes.named(c.sizes.maximum(width, 0))


def _fits(c: Context, room: Index) -> bool:
    """Returns whether a margin is no wider than its axis, as it must be in most frameworks."""
    if c.sizes.is_final or c.sizes.is_local(room):
        return c.sizes.proves(room)
    return c.sizes.holds(room, is_usual=True)


@converts("Pad")
def pad(
    c: Context,
    x: Tensor,
    pads: Integers,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = normalize_axes(range(x.rank) if axes is None else c.integers(axes), x.rank)
    if mode not in ("constant", "edge", "wrap", "reflect"):
        raise FusecError(f"there is no mode {mode!r}")
    widths = c.offsets(pads)
    filler = 0 if value is None or value.spec.size == 0 else value.reshape(())
    before: list[Index] = [0] * x.rank
    after, start, shape = list(before), list(before), list(x.shape)
    for axis, low, high in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        length = x.shape[axis] + low + high
        c.require(length, f"it removes more elements than axis {axis} has")
        # Without a name, the terms of the result's size would multiply with each axis.
        shape[axis] = flow.named(c.builder, length) if c.sizes.is_bound(low, high) else length
        before[axis], after[axis] = _margin(c, low), _margin(c, high)
        start[axis] = before[axis] - low
        if mode == "constant":
            continue
        kept = length - before[axis] - after[axis]
        if before[axis] or after[axis]:
            c.require(kept - 1, f"the mode {mode!r} needs an element along axis {axis}")
        x = narrowed(x, axis, start[axis], c.sizes.named(kept))
        if isinstance(low, int) and isinstance(high, int):
            x = extended(x, axis, before[axis], after[axis], mode, partial(_fits, c))
        else:
            x = continued(x, axis, -before[axis], shape[axis], mode)
    if mode == "constant":
        x = x.apply(Pad, filler, before=tuple(before), after=tuple(after))
        x = x if x.shape == tuple(shape) else x.slice(start, shape)
    return x


@converts("DepthToSpace")
def depth_to_space(c: Context, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = c.sizes.divide(channels, n * n)
    parts, order = {
        "DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3)),
    }[mode]
    blocks = x.reshape((batch, *parts, height, width)).transpose(order)
    return blocks.reshape((batch, depth, height * n, width * n))


@converts("SpaceToDepth")
def space_to_depth(c: Context, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, *space), n = x.shape, blocksize
    height, width = (c.sizes.divide(size, n) for size in space)
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    blocks = x.reshape((batch, channels, height, n, width, n)).transpose(order)
    return blocks.reshape((batch, channels * n * n, height, width))
