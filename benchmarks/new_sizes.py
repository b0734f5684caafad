"""Times the first call at each of many sizes, beside a second call at the same size.

    python benchmarks/new_sizes.py [--only PATTERN] [--sizes N]

The kernels are compiled beforehand, so the difference is what a size costs for being new. The
rows for torch and MiniLM need the `bench` extra. The GPU is the one of cuda_overhead.py, which does
nothing.
"""

import argparse
import re
import statistics
from functools import partial

import models
import numpy as np

import fusec
from fusec.stopwatch import format_seconds, wall_seconds

KERNELS = 300
SMALLEST = 40


def chain(x):
    for _ in range(KERNELS):
        x = fusec.barrier(x * 0.5 + x[::-1])
    return x


def rows(length):
    return np.zeros((length, 8), np.float32)


def jitted():
    function = fusec.jit(chain)
    return lambda length: partial(function, rows(length))


def compiled(target="cpu"):
    function = fusec.compile(fusec.jit(chain).ir(rows(SMALLEST)), target)
    return lambda length: partial(function, rows(length))


def on_an_idle_gpu():
    import torch
    from cuda_overhead import install_idle_device

    install_idle_device()
    function = fusec.jit(chain)
    return lambda length: partial(function, torch.ones(length, 8))


def through_torch():
    import torch

    def layers(x, weight):
        for _ in range(KERNELS // 3):
            x = (x @ weight).softmax(0) @ weight
        return x

    function = torch.compile(layers, backend="fusec", dynamic=True)
    return lambda length: partial(function, torch.from_numpy(rows(length)), torch.ones(8, 8))


def minilm():
    session = fusec.onnx.InferenceSession(models.model_path("minilm"))
    return lambda length: partial(session.run, None, models.feeds("minilm", 1, length))


CASES = {
    "fusec.jit, 300 kernels": jitted,
    "fusec.compile, 300 kernels": compiled,
    "numba target, 300 kernels": partial(compiled, "numba"),
    "torch, 300 layers": through_torch,
    "ONNX, MiniLM": minilm,
    "idle GPU, 300 kernels": on_an_idle_gpu,  # It comes last, since it changes every tensor.
}
"""For each row, a builder of a function from a size to the call at that size."""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    parser.add_argument("--sizes", type=int, default=60)
    options = parser.parse_args()
    print(f"{'medians':28}{'new size':>12}{'again':>12}{'difference':>12}")
    for name in filter(re.compile(options.only).search, CASES):
        call_at = CASES[name]()
        call_at(SMALLEST)()
        calls = [call_at(SMALLEST + n) for n in range(1, options.sizes + 1)]
        pairs = [(wall_seconds(call), wall_seconds(call)) for call in calls]
        columns = *zip(*pairs, strict=True), [new - again for new, again in pairs]
        print(f"{name:28}", *(f"{format_seconds(statistics.median(x)):>11}" for x in columns))


if __name__ == "__main__":
    main()
