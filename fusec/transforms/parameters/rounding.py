"""Rounds a matrix of weights to signed integers, with a scale for each block of each row.

Rows are worked on a few at a time, so nothing as large as the matrix is made in floats.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusec.dialects.dtypes import Array

CHUNK = 1 << 15
"""The number of weights that are worked on at once, which stay in cache through the search."""
STRETCHES = np.linspace(-1.2, 1.2, 9).tolist()
"""The steps by which the search moves a block's extreme weight past the least 4-bit integer."""
LEAST_IMPORTANCE = 1 / 16
"""The share of the median importance that each term gets too, as samples can miss a term."""


class Rounded(NamedTuple):
    integers: Array
    """The rows in `i8`, or in `ui8` as `graph.unpack` reads them."""
    scales: Array
    """A scale for each block of each row."""
    error: float
    """The root of the sum of squared errors, over that of the squared weights."""


def _chunks(
    matrix: Array, block_size: int, dtype: type[np.floating]
) -> Iterator[tuple[slice, Array]]:
    """Yields some rows at a time, with an axis for their blocks."""
    step = max(CHUNK // matrix.shape[1], 1)
    for start in range(0, len(matrix), step):
        rows = np.ascontiguousarray(matrix[start : start + step], dtype)
        yield slice(start, start + step), rows.reshape(len(rows), -1, block_size)


def _ratio(numerator: Array, denominator: Array) -> Array:
    """Returns the quotient, or the numerator where the denominator is 0."""
    return numerator / np.where(denominator == 0, 1, denominator)


def _searched_scales(blocks: Array, importance: Array) -> Array:
    """Returns the 4-bit scales with the least squared error, in which terms count by importance.

    A scale may be negative, so that the extreme weight of either sign gets -8, and all 16
    integers are used. Each candidate rounding is given its best scale, by least squares.
    """
    # NumPy sums across rows much faster than along short ones.
    blocks, importance = blocks.transpose(2, 0, 1).copy(), importance.T[:, None]
    low, high = blocks.min(0), blocks.max(0)
    extreme = np.where(-low > high, low, high)
    blocks = _ratio(blocks, extreme)
    best, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for stretch in STRETCHES:
        integers = np.clip(np.rint(blocks * -(8 + stretch)), -8, 7)
        weighted = integers * importance
        overlap, norm = (np.einsum("kij,kij->ij", weighted, x) for x in (blocks, integers))
        scale = _ratio(overlap, norm)
        gain = scale * overlap
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    return np.asarray(best * extreme)


def _usable(importance: Array | None, terms: int) -> Array:
    """Returns each term's importance, above 0 and at most 1."""
    if importance is None or not 0 < (largest := importance.max()) < np.inf:
        return np.ones(terms, np.float32)
    shares = importance / largest
    floor = max(float(np.median(shares)) * LEAST_IMPORTANCE, 2.0**-24)
    return np.asarray(np.minimum(shares + floor, 1), np.float32)


def _narrowed(scales: Array) -> Array:
    """Returns `f32` scales of blocks in `f16`, if the largest of each row is normal there."""
    largest, limits = np.abs(scales).max(1), np.finfo(np.float16)
    fits = ((largest == 0) | (largest >= limits.tiny)) & (largest <= limits.max)
    is_worthwhile = scales.shape[1] > 1 and scales.dtype == np.float32
    return scales.astype(np.float16) if is_worthwhile and fits.all() else scales


def rounded(matrix: Array, bits: int, block_size: int, importance: Array | None = None) -> Rounded:
    """Quantises a finite matrix to 4 or 8 bits. The block size must divide its rows' length.

    A term's `importance` is the mean square of what it is multiplied by.
    """
    (rows, terms), limit = matrix.shape, 1 << bits - 1
    working = np.float64 if matrix.dtype == np.float64 else np.float32
    importance = _usable(importance, terms).reshape(-1, block_size)
    scales = np.empty((rows, terms // block_size), working)
    for at, blocks in _chunks(matrix, block_size, working):
        is_fine = bits == 8  # Clipping gains nothing with so many steps.
        scales[at] = abs(blocks).max(2) / 127 if is_fine else _searched_scales(blocks, importance)
    most = np.finfo(working).max / limit
    scales = _narrowed(np.clip(scales, -most, most))

    integers = np.empty((rows, terms * bits // 8), np.int8 if bits == 8 else np.uint8)
    errors, norms = list[float](), list[float]()
    for at, blocks in _chunks(matrix, block_size, working):
        scale = scales[at, :, None].astype(working)
        steps = np.clip(np.rint(_ratio(blocks, scale)), -limit + (bits == 8), limit - 1)
        errors.append(norm_of(steps * scale - blocks))
        norms.append(norm_of(blocks))
        q = steps.astype(np.int8).reshape(len(steps), terms)
        integers[at] = q if bits == 8 else (q[:, ::2] & 15 | q[:, 1::2] << 4).view(np.uint8)
    return Rounded(integers, scales, math.hypot(*errors) / (math.hypot(*norms) or 1))


def norm_of(array: Array) -> float:
    """Returns the root of the sum of squares, which does not overflow on the way."""
    flat = array.astype(np.float64).ravel()
    largest = float(np.abs(flat).max(initial=0)) or 1
    flat /= largest
    return math.sqrt(np.einsum("i,i", flat, flat)) * largest
