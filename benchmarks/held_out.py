"""Programs written after the first tuning, to show how the scheduler does on unfamiliar code."""

import numpy as np
from networks import functional
from workload import normals, workload

FLAT = {"small": (777,), "cache": (250_007,), "memory": (12_000_017,)}
GRIDS = {"small": (29, 41), "cache": (431, 617), "memory": (2903, 4099)}
IMAGES = {"small": (1, 6, 10, 14), "cache": (2, 48, 62, 66), "memory": (11, 96, 126, 130)}


@workload(
    "held_out",
    lambda random, n, width: [random.normal(n, 4 * width), random.normal(n, width)],
    small=(3, 50),
    cache=(257, 300),
    memory=(4099, 1000),
)
def lstm_cell(xp):
    def f(gates, cell):
        width = cell.shape[1]
        i, keep, g, o = (gates[:, n * width : (n + 1) * width] for n in range(4))
        i, keep, o = (1 / (1 + xp.exp(-x)) for x in (i, keep, o))
        cell = keep * cell + i * xp.tanh(g)
        return o * xp.tanh(cell), cell

    return f


@lstm_cell.spelt("torch")
def _(*_):
    def f(gates, cell):
        i, keep, g, o = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    return f


@workload("held_out", normals(2), small=(11, 96), cache=(1009, 384), memory=(50_021, 384))
def cosine_similarity(xp):
    return lambda a, b: (a * b).sum(-1) / xp.sqrt((a * a).sum(-1) * (b * b).sum(-1))


@workload("held_out", normals(1), **IMAGES)
def max_pool(xp):
    def f(x):
        n, c, h, w = x.shape
        return x.reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))

    return f


max_pool.spellings["torch"] = lambda *_: lambda x: functional().max_pool2d(x, 2)


@workload("held_out", normals(1), **GRIDS)
def sobel_magnitude(xp):
    def f(image):
        p = xp.pad(image, 1) if xp.__name__ != "torch" else functional().pad(image, (1, 1, 1, 1))
        across, down = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
        gx = across[:-2] + 2 * across[1:-1] + across[2:]
        gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
        return xp.sqrt(gx * gx + gy * gy)

    return f


def _boxes(random, count):
    corner = random.uniform(0, 100, count, 2)
    return np.concatenate([corner, corner + random.uniform(5, 50, count, 2)], 1)


@workload(
    "held_out",
    lambda random, n, m: [_boxes(random, n), _boxes(random, m)],
    small=(23, 19),
    cache=(601, 499),
    memory=(4001, 3001),
)
def box_overlap(xp):
    def f(a, b):
        low = xp.maximum(a[:, None, :2], b[None, :, :2])
        sides = xp.clip(xp.minimum(a[:, None, 2:], b[None, :, 2:]) - low, 0, None)
        shared = sides[..., 0] * sides[..., 1]
        area_a, area_b = ((x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (a, b))
        return shared / (area_a[:, None] + area_b - shared)

    return f


@workload(
    "held_out",
    lambda random, n, width: [random.normal(30_011, width), random.integers(30_011, n, 7)],
    small=(5, 32),
    cache=(1009, 96),
    memory=(20_011, 300),
)
def embedding_bag(xp):
    return lambda table, words: table[words].mean(1)


embedding_bag.spellings["torch"] = lambda *_: (
    lambda table, words: functional().embedding_bag(words, table)
)


@workload("held_out", normals(1), **GRIDS)
def quantize_rows(xp):
    def f(x):
        scale = xp.amax(xp.abs(x), axis=-1, keepdims=True) / 127
        whole = xp.clip(xp.round(x / scale), -127, 127)
        return whole.to(xp.int8) if xp.__name__ == "torch" else whole.astype(xp.int8), scale

    return f


@workload("held_out", lambda random, *shape: [random.integers(2, *shape, dtype=np.uint8)], **GRIDS)
def game_of_life(xp):
    def f(board):
        rows = board + xp.roll(board, 1, 0) + xp.roll(board, -1, 0)
        around = rows + xp.roll(rows, 1, 1) + xp.roll(rows, -1, 1) - board
        return (around == 3) | ((board == 1) & (around == 2))

    return f


@workload(
    "held_out",
    lambda random, n: [random.normal(n // 5, dtype=np.float64), *normals(2, np.float64)(random, 5)],
    **FLAT,
)
def mixture_log_likelihood(xp):
    def f(x, means, log_weights):
        scores = log_weights - 0.5 * (x[:, None] - means) ** 2
        best = xp.amax(scores, axis=1, keepdims=True)
        return (best[:, 0] + xp.log(xp.exp(scores - best).sum(1))).sum()

    return f


@workload(
    "held_out",
    lambda random, *shape: [random.normal(*shape), random.integers(shape[1], shape[0])],
    small=(32, 10),
    cache=(301, 1000),
    memory=(16_001, 1000),
)
def accuracy(xp):
    return lambda logits, labels: (logits.argmax(1) == labels).sum()
