"""onnxruntime's ops on weights that are quantised in blocks, several to a byte."""

import numpy as np

from fusec.dialects.dtypes import U8
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Unpack
from fusec.dialects.graph.moves import narrowed, replaced, swapped, taken
from fusec.dialects.graph.positions import from_the_front, is_outside
from fusec.dialects.index import Index, ceildiv
from fusec.dialects.nn.quantization import dequantized, rounded_in_blocks, spread
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.narrow import Narrow
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.microsoft import biased
from fusec.frontends.onnx.ops.registry import axis_of, converts

INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which a model lets its activations be rounded to 8 bits."""
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
CODEBOOKS = {0: (*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES), 1: _NF4}
"""The number that each code stands for, in bitsandbytes' two formats."""


def _unpacked(x: Tensor, bits: int) -> Tensor:
    return x if bits == 8 else x.apply(Unpack, bits=bits)


def _require_size(x: Tensor, name: str, rows: int, columns: Index) -> Tensor:
    """Returns an input as the matrix that the attributes describe. Older writers flatten it."""
    if x.spec.size != rows * columns:
        raise FusecError(f"{name} must have {rows} rows of {columns} elements, got {x.spec}")
    return x.reshape((rows, columns))


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise FusecError(f"bits must be 2, 4 or 8, not {bits}")
    if block_size < 1 or block_size * bits % 8:
        raise FusecError(f"a block of {block_size} does not fill whole bytes")


def _is_in_order(c: Context, groups: Tensor, count: int, block_size: int) -> bool:
    """Returns whether each term's group is just its block, as GPTQ has it unless it reorders."""
    known = c.numbers(groups)
    return known is not None and np.array_equal(known[:count], np.arange(count) // block_size)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    c: Context,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """Multiplies by weights with a row of blocks for each output. `groups` names each term's."""
    if weight_prepacked:
        raise Unsupported("unsupported ops: com.microsoft.MatMulNBits with prepacked weights")
    _check_blocks(bits, block_size)
    c.sizes.unify(x.shape[-1], K)
    if weights.spec.size == 0:  # A projection that is left out.
        return biased(c, c.builder.fill(0, x.dtype, replaced(x.shape, -1, N)), bias)
    count = ceildiv(K, block_size)
    weights = _require_size(weights, "B", N, count * block_size * bits // 8)
    q = narrowed(_unpacked(weights, bits), 1, 0, K)
    scales = _require_size(scales, "scales", N, count)
    if zeros is None:
        zeros = c.builder.fill(1 << bits - 1, U8)
    elif zeros.dtype.is_float:
        zeros = _require_size(zeros, "zero_points", N, count)
    else:
        zeros = _require_size(zeros, "zero_points", N, ceildiv(count * bits, 8))
        zeros = narrowed(_unpacked(zeros, bits), 1, 0, count)
    if groups is not None and not _is_in_order(c, groups, K, block_size):
        at, block_size = narrowed(groups, 0, 0, K), 0
        scales, zeros = (taken(each, 1, at) if each.rank else each for each in (scales, zeros))
    terms = x.widen()
    if zeros.dtype.is_float:
        scales, zeros = (
            spread(c.sizes, each, q, 1, block_size).widen() for each in (scales, zeros)
        )
        matrix = (q.cast(zeros.dtype) - zeros) * scales
    else:
        matrix = dequantized(c.sizes, q, scales, zeros, 1, block_size)
        if accuracy_level == INT8_ACTIVATIONS and block_size:
            terms = rounded_in_blocks(x, block_size)
    return biased(c, matmul(c, terms, swapped(matrix)), bias and bias.widen()).cast(x.dtype)


@converts("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    c: Context,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """Multiplies by codes of 4 bits, high half first, whose blocks run on across the rows."""
    _check_blocks(4, block_size)
    pairs = _require_size(weights, "B", 1, ceildiv(N * K, 2)).reshape((weights.spec.size, 1))
    codes = narrowed(_unpacked(pairs, 4), 1, 1, 2, -1).reshape((2 * weights.spec.size,))
    numbers = c.constant(np.array(CODEBOOKS[quant_type], np.float32))
    flat = taken(numbers, 0, narrowed(codes, 0, 0, N * K), clamp=True)
    matrix = (flat * spread(c.sizes, scales.widen(), flat, 0, block_size)).reshape((N, K))
    return matmul(c, x.widen(), swapped(matrix) if transB else matrix).cast(x.dtype)


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    c: Context,
    table: Tensor,
    positions: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Dequantises only the rows that it gathers. A position outside the table gives zeros."""
    _check_blocks(bits, block_size)
    along, across = axis_of(table, gather_axis), axis_of(table, quantize_axis)
    is_packed = not isinstance(table, Narrow)
    if is_packed and (along != 0 or (bits < 8 and across in (0, along))):
        raise FusecError("a table of bytes must be gathered along axis 0, and packed along another")
    size = table.shape[along]
    at = from_the_front(positions, size)
    blocks = at.apply(ew.FloorDiv, block_size) if along == across else at
    q, scales = taken(table, along, at, clamp=True), taken(scales, along, blocks, clamp=True)
    zeros = zeros and taken(zeros, along, blocks, clamp=True)
    if is_packed:
        q = _unpacked(q, bits)
        if zeros is None:
            zeros = c.builder.fill(1 << bits - 1, U8)
        else:
            zeros = narrowed(_unpacked(zeros, bits), -1, 0, scales.shape[-1])
    if along == across:
        y = dequantized(c.sizes, q, scales, zeros, 0)
    else:
        axis = across if across < along else across - table.rank
        y = dequantized(c.sizes, q, scales, zeros, axis, block_size)
    is_missing = is_outside(at, 0, size).reshape((*at.shape, *[1] * (table.rank - 1 - along)))
    return select(is_missing, 0, y).cast(scales.dtype)
