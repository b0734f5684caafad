"""`x[key]` and `x[key] = value`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, I64, U64, DType
from fusec.dialects.errors import FusecError, FusecIndexError, FusecTypeError, FusecValueError
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.index import Index, Indices, ceildiv, maximum, minimum
from fusec.dialects.ranges import simplify
from fusec.dialects.tensors import broadcast_shapes
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import gathered, out_of_bounds, require_in_bounds
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.creation import arange
from fusec.frontends.numpy.masks import nonzero
from fusec.frontends.numpy.numbers import as_size
from fusec.frontends.numpy.operands import (
    UNTRACED_DESTINATION,
    aligned,
    as_array,
    as_tensor,
    broadcasted,
    common_type,
    is_traced,
    rank_of,
    require_fit,
    weak_type,
    without_leading_ones,
)
from fusec.frontends.numpy.positions import (
    Position,
    dynamic_bounds,
    dynamic_index,
    dynamic_size,
    dynamic_window,
    is_unknown_integer,
    length_between,
    named_length,
)
from fusec.frontends.numpy.selections import Selection, adds_axis
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace
from fusec.frontends.numpy.view_steps import DynamicSliced, Sliced
from fusec.frontends.numpy.views import reshaped, transpose

_COMBINES = {
    np.add: "add",
    np.subtract: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
}


def _is_array(entry: Any) -> bool:
    return type(entry) in (TracedArray, np.ndarray) or isinstance(entry, list | tuple | range)


def _is_mask(entry: Any) -> bool:
    return _is_array(entry) and as_tensor(entry).dtype is BOOL


def _from_the_front(position: Index, extent: Index) -> Index:
    if (is_counted := current_trace().shapes.decide(position)) is None:
        return position - extent * maximum(minimum(position, 0), -1)
    return position if is_counted else position + extent


def _bound(position: Index, extent: Index, low: Index, high: Index) -> Index:
    """Returns one end of a slice, counted from the front and clamped."""
    decide, position = current_trace().shapes.decide, _from_the_front(position, extent)
    if (is_above := decide(position - low)) is False:
        return low
    is_below = decide(high - position)
    if is_below is False or (is_below is None and decide(position - high)):
        return high
    position = position if is_above else maximum(position, low)
    return position if is_below else minimum(position, high)


def _window(key: slice, shape: Indices, axis: int) -> tuple[Index, Index, Index]:
    """Returns the start, size and step that a slice of the axis picks."""
    extent = shape[axis]
    if is_unknown_integer(key.step) and current_trace().is_reusable:
        current_trace().require((by := dynamic_size(key.step, 0, 1)) - 1, "a step is not positive")
        start, length, _ = _window(slice(key.start, key.stop), shape, axis)
        return start, named_length(ceildiv(length, by)), by
    step = 1 if key.step is None else operator.index(key.step)
    if step == 0:
        raise FusecValueError("a slice step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    first, last = (low, high) if step > 0 else (high, low)
    start, stop = (
        default if end is None else _bound(end, extent, low, high)
        for end, default in zip(dynamic_bounds(key, axis, len(shape)), (first, last), strict=True)
    )
    distance = stop - start if step > 0 else start - stop
    if is_bound(distance):
        return start, named_length(ceildiv(length_between(0, distance), abs(step))), step
    if not current_trace().shapes.holds(distance - 1):
        return 0, 0, 1
    if abs(step) > 1 and not current_trace().shapes.holds(distance - abs(step) - 1):
        return start, 1, 1
    return start, simplify(ceildiv(distance, abs(step)), {}), step


def _position(key: Any, extent: Index) -> Index:
    if not hasattr(key.__class__, "__index__"):
        raise FusecIndexError(f"a {key.__class__.__name__} is not an index")
    shapes, position = current_trace().shapes, as_size(key)
    counted = _from_the_front(position, extent)
    if is_bound(position) or is_bound(extent):
        for constraint in position + extent, extent - 1 - position:
            current_trace().require(constraint, "an index is out of bounds", IndexError)
    elif not (shapes.holds(counted) and shapes.holds(extent - 1 - counted)):
        raise out_of_bounds(shapes.example(position), shapes.example(extent))
    return counted


def _entries(key: Any, shape: Indices) -> list[Any]:
    """Returns one entry for each axis, among any new axes.

    An ellipsis stays, as it separates index arrays.
    """
    entries: list[Any] = []
    rank, lengths = len(shape), dict[int, Index]()
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is Converted and entry.kind is int and entry.size is None:
            entry = TracedArray.new(entry.tensor)
        if type(entry) in (bool, np.bool_) or entry.__class__ is bool:
            raise FusecError("a boolean scalar is not supported as an index")
        if _is_mask(entry):
            if not (mask := as_tensor(entry)).rank:
                raise FusecError("a boolean scalar is not supported as an index")
            for positions, length in zip(nonzero(entry), mask.shape, strict=True):
                lengths[id(positions)] = length
                entries.append(positions)
        else:
            entries.append(entry)
    dots = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    missing = rank - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise FusecIndexError(f"too many indices for an array of rank {rank}")
    at = dots[0] if dots else len(entries)
    entries[at:at] = [slice(None)] * missing
    on_axes = (entry for entry in entries if entry is not None and entry is not Ellipsis)
    for entry, size in zip(on_axes, shape, strict=True):
        if (length := lengths.get(id(entry), 0)) != 0:
            current_trace().shapes.unify(size, length)
            if size != length:
                raise FusecIndexError("a mask does not match the length of the axis that it is on")
    return entries


def _index_array(entry: Any) -> Tensor:
    counts_up = type(entry) is range and entry == range(len(entry))
    index_array = as_tensor(arange(len(entry)) if counts_up else entry)
    if index_array.dtype.is_inexact and not (
        isinstance(entry, list | tuple) and index_array.spec.size == 0
    ):
        raise FusecIndexError("an array that is used as an index must hold integers or booleans")
    return (
        index_array.cast(I64)
        if index_array.dtype.is_float or index_array.dtype is U64
        else index_array
    )


def _check_index_arrays(index_arrays: dict[int, Tensor], shape: Sequence[Index]) -> None:
    try:
        picked = broadcast_shapes(
            *(index_array.shape for index_array in aligned(*index_arrays.values()))
        )
    except FusecValueError as error:
        raise FusecIndexError(f"of the index arrays, {error.cause}") from None
    for axis, index_array in index_arrays.items() if 0 not in picked else ():
        require_in_bounds(index_array, shape[axis])


def _select(x: TracedArray, key: Any) -> tuple[TracedArray, Indexed | None]:
    """Returns a view for the basic part of a key, and any index arrays for axes of that view."""
    entries = _entries(key, x.tensor.shape)
    windows: list[tuple[Index, Index, Index]] = []
    shape: list[Index] = []
    index_arrays: dict[int, Tensor] = {}
    advanced: dict[int, int] = {}
    picked: dict[int, TracedArray | Position] = {}
    is_basic = all(type(x) is TracedArray and x.is_scalar for x in filter(_is_array, entries))
    for position, entry in enumerate(entries):
        if entry is None or entry is Ellipsis:
            shape += [1] * (entry is None)
            continue
        axis, extent = len(windows), x.tensor.shape[len(windows)]
        windows.append((0, extent, 1))
        if type(entry) is slice:
            # Along the rows of a matrix, a window that moves would be read a lane at a time.
            may_move = is_basic and (axis < x.ndim - 1 or x.ndim == 1)
            if may_move and (moving := dynamic_window(entry, extent)) is not None:
                picked[axis] = moving
                shape.append(moving.length)
            else:
                windows[axis] = _window(entry, x.tensor.shape, axis)
                shape.append(windows[axis][1])
            continue
        advanced[position] = len(shape)
        index = dynamic_index(entry, extent)
        if index is None and not _is_array(entry):
            windows[axis] = _position(entry, extent), 1, 1
        elif not is_basic:
            index_arrays[len(shape)] = _index_array(entry) if index is None else index.tensor
            shape.append(extent)
        elif index is None:
            require_in_bounds(_index_array(entry), extent)
            _position(0, extent)  # An empty axis has nothing to view.
            picked[axis] = entry
        else:
            picked[axis] = index
    if index_arrays:
        _check_index_arrays(index_arrays, shape)
    start, size, step = zip(*windows, strict=True) if windows else ((), (), ())
    if any(
        window != (0, extent, 1) for window, extent in zip(windows, x.tensor.shape, strict=True)
    ):
        strides = [a * b for a, b in zip(x.symbolic_strides, step, strict=True)]
        x = x.viewed(Sliced(start, size, step), strides)
    if positions := tuple(picked.values()):
        identities = tuple(at.node if isinstance(at, TracedArray) else at for at in positions)
        x = x.viewed(DynamicSliced(tuple(picked), identities, positions), x.symbolic_strides)
    view = x if tuple(shape) == x.tensor.shape and not x.is_scalar else reshaped(x, shape)
    if not index_arrays:
        return view, None
    # Integers count as index arrays, and an ellipsis separates them even if it stands for no axis.
    are_adjacent = max(advanced) - min(advanced) < len(advanced)
    return view, Indexed(view.tensor, index_arrays, min(advanced.values()) if are_adjacent else 0)


def _masked(x: TracedArray, key: Any, known_too: bool) -> Selection | None:
    """Returns the selection from a view of x, if the key has one mask among slices and integers."""
    entries = key if type(key) is tuple else (key,)
    if lazy := [entry for entry in entries if type(entry) is Selection]:
        raise lazy[0].compaction(*lazy)
    arrays = [at for at, entry in enumerate(entries) if _is_array(entry)]
    if len(arrays) != 1 or not _is_mask(given := entries[arrays[0]]):
        return None
    if not known_too and (not is_traced(given) or as_array(given).known_value() is not None):
        return None
    mask, before, after = as_tensor(given), entries[: arrays[0]], entries[arrays[0] + 1 :]
    view, _ = _select(x, (*before, *[slice(None)] * mask.rank, *after))
    first = sum(map(adds_axis, before))
    if any(entry is Ellipsis for entry in before):
        first = view.ndim - mask.rank - sum(map(adds_axis, after))
    axes = range(first, first + mask.rank)
    for axis, size in zip(axes, mask.shape, strict=True):
        current_trace().shapes.unify(size, view.tensor.shape[axis])
    if mask.shape != view.tensor.shape[axes.start : axes.stop]:
        raise FusecIndexError(f"the mask {mask.spec} does not match {x.tensor.spec}")
    # Integers count as index arrays, and any that stand apart put the selected axis first.
    advanced = [at for at, e in enumerate(entries) if e is not Ellipsis and not adds_axis(e)]
    if advanced[-1] - advanced[0] >= len(advanced):
        view, first = transpose(view, [*axes, *(a for a in range(view.ndim) if a not in axes)]), 0
    return Selection(view, mask, view.ndim - first - mask.rank)


def _has_ellipsis(key: Any) -> bool:
    return any(entry is Ellipsis for entry in (key if type(key) is tuple else (key,)))


def get_item(x: TracedArray, key: Any) -> TracedArray | Selection:
    if (selection := _masked(x, key, known_too=False)) is not None:
        if not selection.is_lazy:
            return selection.compacted()
        selection.whole = TracedArray.new(selection.whole.tensor, [selection.whole], scalar=False)
        return selection
    view, indexed = _select(x, key)
    if indexed is not None:
        return TracedArray.new(indexed.from_rows(gathered(indexed)))
    has_ellipsis = _has_ellipsis(key)
    if view.ndim == 0 and (x.is_scalar or not has_ellipsis):
        return TracedArray.new(view.tensor, scalar=not has_ellipsis)
    return TracedArray(x.storage, x.node, x.symbolic_strides) if view is x else view


def _assigned(value: Any, dtype: DType, shape: Indices) -> Tensor:
    return broadcasted(without_leading_ones(as_tensor(value, dtype), len(shape)), shape)


def set_item(x: TracedArray, key: Any, value: Any) -> None:
    is_uniform = type(value) is Selection or rank_of(value) == 0
    if (selection := _masked(x, key, known_too=is_uniform)) is not None:
        if not is_uniform and type(key) is not tuple and selection.ndim == 1 < rank_of(value):
            raise FusecTypeError("a mask of every axis takes a value of one axis at most")
        old = selection.whole.tensor
        if not selection.fits(value):
            places = selection.places()
            flat = places.scatter(_assigned(value, old.dtype, places.shape), unchecked=True)
            return selection.whole.overwrite(flat.reshape(old.shape))
        new = as_tensor(selection.spread(value), old.dtype)
        new = new if new.rank == 0 else _assigned(selection.spread(value), old.dtype, old.shape)
        selection.whole.overwrite(select(selection.condition, new, old))
        return
    view, indexed = _select(x, key)
    if indexed is not None:
        values = _assigned(value, view.tensor.dtype, indexed.shape)
        view.overwrite(indexed.scatter(values, unchecked=True))
    else:
        # A boolean element takes the truth of an array of one element, where a number refuses it.
        is_number = view.ndim == 0 and not _has_ellipsis(key) and view.dtype != bool
        if rank_of(value) > view.ndim and (is_number or isinstance(value, list | tuple)):
            raise FusecValueError(
                f"a sequence of {rank_of(value)} axes does not fit in {view.ndim}"
            )
        require_fit(value, view.tensor.dtype)
        view.overwrite(_assigned(value, view.tensor.dtype, view.tensor.shape))


def update_at(ufunc: np.ufunc, x: Any, key: Any, *values: Any) -> None:
    """Traces `ufunc.at`."""
    if type(x) is not TracedArray:
        raise FusecError(UNTRACED_DESTINATION)
    view, indexed = (x, None) if _masked(x, key, known_too=False) is not None else _select(x, key)
    # Here NumPy gives even a Python number a type of its own, and casts after each update.
    working = common_type(x, *values, weak=False)
    if indexed is None:
        typed = (
            as_array(each).astype(working.numpy) if weak_type(each) else each for each in values
        )
        x[key] = ufunc(x[key], *typed).astype(x.dtype)
        return
    name = f"{ufunc.__name__}.at"
    if ufunc not in _COMBINES:
        known = ", ".join(each.__name__ for each in _COMBINES)
        raise FusecError(f"{name} is not supported with index arrays (these are: {known})")
    updates = _assigned(values[0], working, indexed.shape)
    if working.is_integer and x.tensor.dtype.is_integer and _COMBINES[ufunc] in ("add", "mul"):
        updates = updates.cast(x.tensor.dtype)  # Integers wrap alike before and after these.
    updates = -updates if ufunc is np.subtract else updates
    view.overwrite(indexed.scatter(updates, combine=_COMBINES[ufunc], unchecked=True))
