"""Times attention in fusec and in torch: a token against a cache, and both passes in bfloat16.

    python benchmarks/attention.py [PATTERN]

A token takes turns among so many caches that each comes from memory, as in a model. The rate counts
the keys and values in use. Where a cache is half filled, torch is given only that half.
"""

import re
import sys
import time
from functools import partial
from itertools import cycle

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import fusec
from fusec import nn
from fusec.stopwatch import format_seconds, seconds_per_call

TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16}
HEADS = [(9, 3, 64), (32, 8, 128)]
"""The heads of the queries, those of the keys, and their width."""
LENGTHS = [256, 2048, 16384]
SEQUENCES = [(8, 12, 128, 64), (2, 12, 197, 64), (1, 8, 1031, 128)]
UNCACHED_BYTES = 256 << 20
RANDOM = np.random.default_rng(0)


def normal(dtype, *shape):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def tensor(x):
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))


def in_turn(function, arguments):
    turns = cycle(arguments)
    return lambda: function(*next(turns))


def token(dtype, heads, groups, width, length, capacity):
    """Returns a call in fusec, the same in torch, and the bytes that it must read."""
    q, cache = normal(dtype, 1, heads, 1, width), normal(dtype, 2, 1, groups, capacity, width)
    nbytes = cache.nbytes * length // capacity
    caches = [tuple(cache.copy()) for _ in range(-(-UNCACHED_BYTES // nbytes))]
    masks = [np.arange(capacity) < length] * (capacity > length)
    ours = in_turn(fusec.jit(nn.attention), [(q, k, v, *masks) for k, v in caches])
    given = [(tensor(q), *(tensor(x)[:, :, :length] for x in pair)) for pair in caches]
    return ours, in_turn(partial(F.scaled_dot_product_attention, enable_gqa=True), given), nbytes


def sequence(shape, has_gradient):
    arrays = [normal(ml_dtypes.bfloat16, *shape) for _ in range(3)]
    operands = [tensor(x).requires_grad_(has_gradient) for x in arrays]

    def step(attend):
        y = attend(*operands)
        return torch.autograd.grad(y, operands, y)[0] if has_gradient else y

    def plain(*operands):
        return F.scaled_dot_product_attention(*operands)

    torch.compiler.reset()
    return partial(step, torch.compile(plain, backend="fusec")), partial(step, plain), 0


def cases():
    for name, dtype in TYPES.items():
        for heads in HEADS:
            title = "token {} {} on {} heads of {}".format(name, *heads)
            for length in LENGTHS:
                yield f"{title}, {length} keys", partial(token, dtype, *heads, length, length)
            yield f"{title}, 2048 of 4096 keys", partial(token, dtype, *heads, 2048, 4096)
    for shape in SEQUENCES:
        yield f"forward bf16 {shape}", partial(sequence, shape, False)
        yield f"both passes bf16 {shape}", partial(sequence, shape, True)


def main():
    for title, prepare in cases():
        if not re.search("".join(sys.argv[1:]), title):
            continue
        *calls, nbytes = prepare()
        ours, theirs = (each() for each in calls)
        ours = ours if isinstance(ours, torch.Tensor) else tensor(ours)
        assert (ours - theirs).float().norm() <= 2**-6 * theirs.float().norm(), title
        times = []
        for call in calls:
            time.sleep(0.1)  # The other pool's threads stop spinning.
            times.append(seconds_per_call(call, 0.1))
        cells = (
            f"{x} {format_seconds(t):>8}" for x, t in zip(("fusec", "torch"), times, strict=True)
        )
        rate = f"{nbytes / times[0] / 1e9:.0f} GB/s" if nbytes else ""
        print(f"{title:52}", *cells, f"{times[1] / times[0]:5.2f}x", rate, flush=True)


if __name__ == "__main__":
    main()
