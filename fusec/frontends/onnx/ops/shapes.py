"""Ops that rearrange a tensor by rules that are known at compile time."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, replaced, taken, tiled
from fusec.dialects.index import Expr, Index, ceildiv, exact_quotient, product
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.tensors import broadcast_shapes, normalize_axes
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import Integers, axis_of, converts

ENDLESS = (1 << 31) - 1
"""Exporters write "to the end" as a bound at least this far away."""


@converts("Reshape")
def reshape(c: Context, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = c.indices(shape)
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(sizes)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = c.sizes.divide(x.spec.size, -product(sizes))
    c.sizes.unify(x.spec.size, product(sizes))
    return x.reshape(sizes)


@converts("Flatten")
def flatten(c: Context, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else axis_of(x, axis)
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(c: Context, x: Tensor, axes: Integers | None = None) -> Tensor:
    dropped = normalize_axes(() if axes is None else c.integers(axes), x.rank)
    if not dropped:  # onnxruntime takes an empty list to be a missing one.
        return x.reshape([size for size in x.shape if not c.sizes.equal(size, 1)])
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
    sizes = tuple(c.indices(shape))
    c.sizes.align(x.shape, sizes)
    return x.broadcast_to(broadcast_shapes(x.shape, sizes))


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
    if total != x.shape[axis]:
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
    """A slice's start or end, counted from the front and clamped."""
    if isinstance(at, Expr):
        # These are rarely meant to be clamped, and the slice checks that they need not be.
        if max(at.terms.values()) < 0:
            at = at + size if c.sizes.holds(-1 - at, checked=True) else at
        elif not c.sizes.holds(at, checked=True):
            at = at + size
        at = at if c.sizes.holds(at - low, checked=True) else low
        return at if c.sizes.holds(high - at, checked=True) else high
    if isinstance(size, Expr) and abs(at) >= ENDLESS:
        return high if at > 0 else low
    if at in (0, -1) or (at == 1 and high == size):
        return at + size if at < 0 else at  # Only an empty axis lacks these.
    return c.sizes.maximum(at + size, low) if at < 0 else c.sizes.minimum(at, high)


@converts("Slice")
def slice_(
    c: Context,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = c.indices(starts), c.indices(ends)
    chosen = normalize_axes(range(len(firsts)) if axes is None else c.integers(axes), x.rank)
    strides = [1] * len(firsts) if steps is None else c.integers(steps)
    start: list[Index] = [0] * x.rank
    size, step = list(x.shape), [1] * x.rank
    for axis, first, last, by in zip(chosen, firsts, lasts, strides, strict=True):
        if by == 0:
            raise FusecError("a step cannot be 0")
        if by < 0 and last in (ENDLESS, MAX_INTEGER):
            last = -last  # To onnxruntime these mean "to the end" in either direction.
        length = x.shape[axis]
        high = length if by > 0 else length - 1
        first = _bound(c, first, length, 0, high)
        last = _bound(c, last, length, 0 if by > 0 else -1, high)
        distance = last - first if by > 0 else first - last
        if length == 0 or not c.sizes.holds(distance, checked=True):
            first, distance = 0, 0
        by = max(min(by, ENDLESS), -ENDLESS)
        start[axis], size[axis], step[axis] = first, ceildiv(distance, abs(by)), by
    return x.slice(start, size, step)


def _margin(c: Context, x: Tensor, axis: int, first: Index, width: Index, mode: str) -> Tensor:
    """What stands at `width` positions from `first`, which lie outside x."""
    at, length = c.iota(width) + first, x.shape[axis]
    if mode == "wrap":
        at = at.apply(ew.Remainder, length)
    elif mode == "reflect":
        period = at.like(2 * length - 2).apply(ew.Maximum, 1)
        at = at.like(length - 1) - abs(at.apply(ew.Remainder, period) - (length - 1))
    elif mode != "edge":
        raise FusecError(f"there is no mode {mode!r}")
    return taken(x, axis, at, clamp=True)


@converts("Pad")
def pad(
    c: Context,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = normalize_axes(range(x.rank) if axes is None else c.integers(axes), x.rank)
    widths = c.indices(pads)
    before: list[Index] = [0] * x.rank
    after: list[Index] = [0] * x.rank
    cuts: list[tuple[int, Index, Index]] = []
    for axis, *pair in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        low, high = (0 if c.sizes.holds(width, checked=True) else -width for width in pair)
        before[axis], after[axis] = pair[0] + low, pair[1] + high
        cuts.append((axis, low, low + high))
    if mode == "constant":
        filler = 0 if value is None or value.spec.size == 0 else value.reshape(())
        x = x.apply(Pad, filler, before=tuple(before), after=tuple(after))
    for axis, start, lost in cuts:
        x = narrowed(x, axis, start, x.shape[axis] - lost)
    for axis in (a for a in chosen if mode != "constant" and (before[a] or after[a])):
        head = _margin(c, x, axis, -before[axis], before[axis], mode)
        tail = _margin(c, x, axis, x.shape[axis], after[axis], mode)
        x = concat(c, head, x, tail, axis=axis)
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
