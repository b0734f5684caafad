"""Times single sorts and scatters in eager torch, and through `torch.compile`.

python benchmarks/sorts_and_scatters.py [PATTERN]

A sort's calls take turns with several inputs. On one input alone, the processor would learn every
branch of a comparison sort.
"""

import itertools
import re
import sys

import torch
from torch import randn

from fusec.stopwatch import seconds_per_call


def _sorts():
    for rows, length, k, dtype in [
        (1, 50_257, 50_257, torch.float32),
        (1, 50_257, 50_257, torch.float64),
        (1, 8400, 300, torch.float32),
        (1000, 1000, 1000, torch.float32),
        (20_000, 50, 50, torch.float32),
        (32, 32_000, 50, torch.float32),
    ]:
        inputs = [(randn(rows, length, dtype=dtype),) for _ in range(16 if rows == 1 else 2)]
        function = torch.sort if k == length else lambda x, k=k: x.topk(k)
        yield f"{k} of {rows}x{length} {dtype}", function, inputs


def _scatters():
    def at(length, *shape):
        return torch.randint(length, shape)

    def index_add(x, positions, rows):
        return x.index_add(0, positions, rows)

    def scatter_add(x, positions, values):
        return x.scatter_add(-1, positions, values)

    def greatest(x, positions, rows):
        return x.scatter_reduce(0, positions[:, None].expand_as(rows), rows, "amax")

    def put(x, i, j, values):
        return x.index_put((i, j), values, accumulate=True)

    def embedding_gradient(dy, words):
        return torch.ops.aten.embedding_dense_backward(dy, words, 8000, -1, False)

    square, rows = randn(1000, 1000), (randn(10_000, 64), at(10_000, 100_000), randn(100_000, 64))
    yield "index_add, rows of 64", index_add, [rows]
    wide = randn(4096, 512), at(4096, 8192), randn(8192, 512)
    yield "index_add, rows of 512", index_add, [wide]
    yield "scatter_reduce, rows of 64", greatest, [rows]
    yield "scatter_add along rows", scatter_add, [(square, at(1000, 1000, 1000), randn(1000, 1000))]
    yield "scatter_add, one axis", scatter_add, [(randn(10_000), at(10_000, 10**6), randn(10**6))]
    yield "index_put, adding", put, [(square, *at(1000, 2, 300_000), randn(300_000))]
    yield "embedding's gradient", embedding_gradient, [(randn(8192, 256), at(8000, 8192))]


def _seconds(function, inputs):
    turns = itertools.cycle(inputs)
    function(*inputs[0])
    return seconds_per_call(lambda: function(*next(turns)), 0.1)


def main():
    for title, function, inputs in itertools.chain(_sorts(), _scatters()):
        if re.search("".join(sys.argv[1:]), title):
            torch.compiler.reset()
            compiled = torch.compile(lambda *x, f=function: f(*x), backend="fusec")
            eager, ours = (_seconds(each, inputs) * 1e6 for each in (function, compiled))
            print(f"{title:36} eager {eager:7.0f} us  fusec {ours:6.0f} us  {eager / ours:.2f}x")


if __name__ == "__main__":
    main()
