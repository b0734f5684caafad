"""One feature at a time, on everyday data: small, of the usual size, and ten times that.

Each function takes the contender's module first. That is NumPy, torch or jax.numpy, and for the
spelling called `nn`, fusec.nn.
"""

import importlib
from functools import partial

import ml_dtypes
import numpy as np
from networks import functional, jax_nn
from workload import WORKLOADS, Workload, normals, rows_and_vectors

MODULES = {"torch": "torch", "jax": "jax.numpy", "nn": "fusec.nn"}


def sizes(small, usual, large):
    return {"small": small, "usual": usual, "large": large}


def tall(width, elements=1_000_000):
    return sizes(*((max(elements * n // 200 // width, 2) + 1, width) for n in (1, 200, 2000)))


FLAT = sizes((4999,), (1_000_003,), (10_000_019,))
GRID = sizes((61, 83), (1000, 1003), (3001, 3343))
SQUARE = sizes((64, 64), (1024, 1024), (3200, 3200))
CUBE = sizes((11, 19, 23), (67, 128, 117), (211, 200, 239))
PHOTO = sizes((32, 48, 3), (480, 640, 3), (1536, 2048, 3))
IMAGES = sizes((1, 8, 24, 24), (4, 64, 56, 56), (40, 64, 56, 56))


def _spelling(contender, function, *arrays):
    return partial(function, importlib.import_module(MODULES[contender]))


def case(name, inputs, sizes, function=None, inductor=False, through="jit", **spellings):
    """Registers a workload. Inductor runs only where it has ops to fuse, or it would be eager."""
    peers = {"numpy": function, "eager": True, "inductor": inductor}
    peers["jax"] = function or "jax" in spellings
    WORKLOADS[name] = Workload(
        name,
        "sweep",
        sizes,
        inputs,
        function and (lambda xp: partial(function, xp)),
        {each: partial(_spelling, each, spelt) for each, spelt in spellings.items()},
        peers=[peer for peer, runs in peers.items() if runs],
        through=through,
        tolerance=3e-2 if "f16_" in name else Workload.tolerance,
    )


def typed(dtype, inputs):
    return lambda *arguments: [x.astype(dtype) for x in inputs(*arguments)]


def integers(dtype, high, count=1):
    return lambda random, *shape: [random.integers(high, *shape, dtype=dtype) for _ in range(count)]


def shaped(shapes):
    return lambda random, *size: [random.normal(*shape) for shape in shapes(*size)]


def softmax(xp, x):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


ONE, TWO = normals(1), normals(2)
DOUBLE, DOUBLES = normals(1, np.float64), normals(2, np.float64)
RED, GREEN, BLUE = np.float32([0.299, 0.587, 0.114])
SOFTMAX = {"function": softmax, "torch": lambda _, x: x.softmax(-1)}

# Types

case("f64_softmax", DOUBLE, GRID, **SOFTMAX)
case("f64_sin_cos", DOUBLES, FLAT, lambda xp, a, b: xp.sin(a) * xp.cos(b), True)
case("f64_power", DOUBLES, FLAT, lambda xp, a, b: xp.abs(a) ** b)
case("f64_log", DOUBLE, FLAT, lambda xp, x: xp.log(x * x))
case("f64_tanh", DOUBLE, FLAT, lambda xp, x: xp.tanh(x))
case("f64_sum", DOUBLE, FLAT, lambda xp, x: x.sum())
case("f64_dot", DOUBLES, FLAT, lambda xp, a, b: a @ b)
case("f64_column_std", DOUBLE, GRID, lambda xp, x: x.std(0), torch=lambda _, x: x.std(0, False))
case("f16_axpy", typed(np.float16, TWO), FLAT, lambda xp, a, b: a * 2 + b, True)
case("f16_row_sum", typed(np.float16, ONE), GRID, lambda xp, x: x.sum(1))
case(
    "f16_layer_norm",
    typed(np.float16, rows_and_vectors(1, 2)),
    tall(768),
    nn=lambda nn, x, scale, shift: nn.layer_norm(x, scale, shift),
    torch=lambda _, x, scale, shift: functional().layer_norm(x, scale.shape, scale, shift),
)
case(
    "bf16_swiglu",
    typed(ml_dtypes.bfloat16, TWO),
    FLAT,
    inductor=True,
    nn=lambda nn, a, b: nn.silu(a) * b,
    torch=lambda _, a, b: functional().silu(a) * b,
    jax=lambda _, a, b: jax_nn().silu(a) * b,
)
case("bf16_add", typed(ml_dtypes.bfloat16, TWO), FLAT, lambda xp, a, b: a + b)
case("i32_hash", integers(np.int32, 1 << 30), FLAT, lambda xp, x: ((x >> 16) ^ x) * 73244475)
case("i64_digits", integers(np.int64, 1 << 40), FLAT, lambda xp, x: x // 1000 % 60)
case("i32_divide", integers(np.int32, 1 << 20, 2), FLAT, lambda xp, a, b: a // (b + 1))
case("i64_max", integers(np.int64, 1 << 40), FLAT, lambda xp, x: x.max())
case("u8_sum", integers(np.uint8, 256), FLAT, lambda xp, x: x.sum())
case(
    "u8_gray",
    integers(np.uint8, 256),
    PHOTO,
    lambda xp, x: x[..., 0] * RED + x[..., 1] * GREEN + x[..., 2] * BLUE,
)
case(
    "f32_to_i64",
    ONE,
    FLAT,
    lambda xp, x: (x * 100).astype(xp.int64),
    torch=lambda _, x: (x * 100).long(),
)

# Skinny shapes

case("norm_of_3", ONE, tall(3), lambda xp, x: x / xp.sqrt((x * x).sum(1, keepdims=True)), True)
case("mean_of_3_columns", ONE, tall(3), lambda xp, x: x.mean(0))
case("mean_of_13_columns", ONE, tall(13), lambda xp, x: x.mean(0))
case("sum_rows_of_13", ONE, tall(13), lambda xp, x: x.sum(1))
case("scale_rows_of_11", rows_and_vectors(1, 2), tall(11), lambda xp, x, a, b: x * a + b)
case("softmax_of_10", ONE, tall(10), **SOFTMAX)
case("argmax_of_10", ONE, tall(10), lambda xp, x: x.argmax(1))
case("softmax_of_a_vector", ONE, FLAT, **SOFTMAX)

# Layouts

case("add_transposed", TWO, SQUARE, lambda xp, a, b: a + b.T)
case("every_other", ONE, GRID, lambda xp, x: x[::2, ::2] * 2)
case("one_column", ONE, tall(7), lambda xp, x: x[:, 3] * 2)
case(
    "reversed",
    TWO,
    GRID,
    lambda xp, a, b: a[::-1, ::-1] + b,
    torch=lambda _, a, b: a.flip(0, 1) + b,
)
case(
    "swap_channels",
    integers(np.uint8, 256),
    PHOTO,
    lambda xp, x: x[..., ::-1].copy(),
    torch=lambda _, x: x.flip(2),
)
case("transpose", ONE, GRID, lambda xp, x: x.T.copy(), torch=lambda _, x: x.T.contiguous())
case(
    "to_channels_last",
    ONE,
    IMAGES,
    lambda xp, x: x.transpose(0, 2, 3, 1).copy(),
    torch=lambda _, x: x.permute(0, 2, 3, 1).contiguous(),
)
case(
    "to_channels_first",
    integers(np.uint8, 256),
    PHOTO,
    lambda xp, x: x.transpose(2, 0, 1).copy(),
    torch=lambda _, x: x.permute(2, 0, 1).contiguous(),
)

# Reductions and scans

for axis in range(3):
    case(f"sum_axis_{axis}", ONE, CUBE, lambda xp, x, axis=axis: x.sum(axis))
    case(f"max_axis_{axis}", ONE, CUBE, lambda xp, x, axis=axis: xp.amax(x, axis))
    case(f"argmax_axis_{axis}", ONE, CUBE, lambda xp, x, axis=axis: x.argmax(axis))
    case(f"cumsum_axis_{axis}", ONE, CUBE, lambda xp, x, axis=axis: x.cumsum(axis))
case("argmax", ONE, FLAT, lambda xp, x: x.argmax())
case("argmax_of_long_rows", ONE, tall(32_000), lambda xp, x: x.argmax(1))
case("min_and_max", ONE, FLAT, lambda xp, x: (x.min(), x.max()), torch=lambda _, x: x.aminmax())
case("any_in_rows", ONE, GRID, lambda xp, x: (x > 3).any(1), True)
case("all_in_columns", ONE, GRID, lambda xp, x: (x < 3).all(0), True)
case("any_of_bools", typed(bool, integers(np.uint8, 1)), FLAT, lambda xp, x: x.any())
case("count_bools", typed(bool, integers(np.uint8, 2)), FLAT, lambda xp, x: xp.count_nonzero(x))
case("nanmean", ONE, GRID, lambda xp, x: xp.nanmean(x, 1))
case("cumsum", DOUBLE, FLAT, lambda xp, x: x.cumsum(0))
case("i64_cumsum", integers(np.int64, 100), FLAT, lambda xp, x: x.cumsum(0))
case(
    "drawdown",
    DOUBLE,
    FLAT,
    lambda xp, x: xp.maximum.accumulate(x) - x,
    torch=lambda _, x: x.cummax(0)[0] - x,
    jax=lambda _, x: importlib.import_module("jax.lax").cummax(x) - x,
)

# Indexing


def _table_and_picks(random, count, *width):
    return [random.normal(count, *width), random.integers(count, count)]


case("take", _table_and_picks, FLAT, lambda xp, x, at: xp.take(x, at))
case(
    "take_rows",
    _table_and_picks,
    tall(100),
    lambda xp, x, at: xp.take(x, at, 0),
    torch=lambda _, x, at: x.index_select(0, at),
)
case(
    "take_columns",
    lambda random, n, m: [random.normal(n, m), random.integers(m, m // 2)],
    GRID,
    lambda xp, x, at: xp.take(x, at, 1),
    torch=lambda _, x, at: x.index_select(1, at),
)
case(
    "take_along_rows",
    lambda random, n, m: [random.normal(n, m), random.integers(m, n, m)],
    GRID,
    lambda xp, x, at: xp.take_along_axis(x, at, 1),
    torch=lambda _, x, at: x.gather(1, at),
)
case(
    "look_up_bytes",
    lambda random, *shape: [random.normal(256), random.integers(256, *shape, dtype=np.uint8)],
    PHOTO,
    lambda xp, table, x: xp.take(table, x),
    torch=lambda _, table, x: table[x.int()],
)
for name, shapes in {"histogram": FLAT, "segment_sum": tall(64)}.items():
    case(
        name,
        lambda random, n, *width: [random.normal(n, *width), random.integers(1000, n)],
        shapes,
        nn=lambda nn, x, at: nn.segment_sum(x, at, 1000),
        torch=lambda _, x, at: x.new_zeros(1000, *x.shape[1:]).index_add_(0, at, x),
        jax=lambda xp, x, at: xp.zeros((1000, *x.shape[1:]), x.dtype).at[at].add(x),
    )
for k, width in ((3, 64), (10, 1000), (50, 32_000)):
    case(
        f"top_{k}_of_{width}",
        ONE,
        tall(width),
        nn=lambda nn, x, k=k: nn.top_k(x, k)[0],
        torch=lambda _, x, k=k: x.topk(k)[0],
        jax=lambda _, x, k=k: importlib.import_module("jax.lax").top_k(x, k)[0],
    )
case(
    "one_hot",
    lambda random, n, depth: [random.integers(depth, n)],
    tall(100),
    nn=lambda nn, labels: nn.one_hot(labels, 100),
    torch=lambda xp, labels: xp.zeros(len(labels), 100).scatter_(1, labels[:, None], 1),
    jax=lambda _, labels: jax_nn().one_hot(labels, 100, dtype=np.float32),
)

# Movement

case("concatenate", TWO, GRID, lambda xp, a, b: xp.concatenate([a, b], 1))
case("stack_last", normals(3), tall(1, 300_000), lambda xp, *parts: xp.stack(parts, -1))
case("pad", ONE, GRID, lambda xp, x: xp.pad(x, 2), torch=lambda _, x: functional().pad(x, [2] * 4))
case(
    "pad_reflect",
    ONE,
    IMAGES,
    lambda xp, x: xp.pad(x, [(0, 0), (0, 0), (3, 3), (3, 3)], "reflect"),
    torch=lambda _, x: functional().pad(x, [3] * 4, "reflect"),
)
case(
    "upsample",
    ONE,
    IMAGES,
    lambda xp, x: x.repeat(2, 2).repeat(2, 3),
    torch=lambda _, x: functional().interpolate(x, scale_factor=2),
)
case("tile", ONE, tall(30, 200_000), lambda xp, x: xp.tile(x, (2, 3)))
case("roll", ONE, GRID, lambda xp, x: xp.roll(x, 5, 1))
case("tril", ONE, GRID, lambda xp, x: xp.tril(x))
