"""Draws random shapes, and lists those that are far slower than their neighbours or the floor.

    python benchmarks/cliffs.py [--seed N] [--count N] [--only PATTERN] [CASE ...]

A case is written as `kind:sizes:way`, such as `a@b.T:1x48048x384:constant`. A shape's neighbours
have one size changed by 1, or every size rounded to a multiple of 64 or to a power of two.
"""

import argparse
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

import fusec
from fusec.costs import power_of_two
from fusec.dialects.dtypes import F32
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul, swapped
from fusec.dialects.graph.parameters import parameter
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.tensors import Spec, tensor_type
from fusec.floor import floor_seconds
from fusec.stopwatch import format_seconds, seconds_per_call

WAYS = ("static", "symbolic", "constant")
"""Sizes are in the IR, or traced by `fusec.jit`, or in the IR with the last operand a parameter."""
LEAST_OPERATIONS, MOST_OPERATIONS, MOST_ELEMENTS = 1 << 20, 1 << 30, 1 << 25
CLIFF, FAR_FROM_FLOOR = 1.5, 0.3


class Kind(NamedTuple):
    """A computation, on arrays and on a graph's tensors. Its work is a product of all its sizes."""

    largest: tuple[int, ...]
    shapes: Callable
    on_arrays: Callable
    on_tensors: Callable
    ways: tuple[str, ...] = WAYS
    operations: Callable = math.prod


def _product(flips, is_batched):
    """The sizes are any batch, and then rows, columns and terms."""

    def shapes(*sizes):
        *batch, rows, columns, terms = sizes
        sides = zip(((rows, terms), (terms, columns)), flips, strict=True)
        return [(*batch, *(each[::-1] if flip else each)) for each, flip in sides]

    def on_arrays(a, b):
        return (a.swapaxes(-1, -2) if flips[0] else a) @ (b.swapaxes(-1, -2) if flips[1] else b)

    def on_tensors(a, b):
        return (swapped(a) if flips[0] else a).apply(MatMul, swapped(b) if flips[1] else b)

    largest = (256, 512, 512, 512) if is_batched else (20_000, 60_000, 20_000)
    return Kind(largest, shapes, on_arrays, on_tensors)


def _convolution(window):
    """The sizes are the batch, the channels, the outputs and the side of the image."""
    padding = (window // 2,) * 2
    return Kind(
        (16, 512, 512, 128),
        lambda n, c, k, side: [(n, c, side, side), (k, c, window, window)],
        lambda x, w: fusec.nn.conv(x, w, padding=window // 2),
        lambda x, w: x.apply(Conv, w, before=padding, after=padding),
        operations=lambda sizes: math.prod(sizes) * sizes[-1] * window**2,
    )


def _reduction(axis):
    return Kind(
        (4000, 4000, 4000),
        lambda *sizes: [sizes],
        lambda x: x.sum(axis),
        lambda x: x.sum([axis]),
        WAYS[:2],
    )


KINDS = {
    **{
        f"{'batch.' * is_batched}a{'.T' * left}@b{'.T' * right}": _product(
            (left, right), is_batched
        )
        for is_batched in (False, True)
        for left in (False, True)
        for right in (False, True)
    },
    **{f"conv{window}": _convolution(window) for window in (1, 3)},
    **{f"sum{axis}": _reduction(axis) for axis in range(3)},
}


def _module(build, arrays, has_weight):
    given = arrays[:-1] if has_weight else arrays
    block = Block(arg_types=[tensor_type(Spec(x.shape, F32)) for x in given])
    builder = GraphBuilder(block.add_op)
    weights = [parameter(builder, "weight", arrays[-1])] if has_weight else []
    result = build(*(Tensor(builder, x) for x in block.args), *weights).value
    block.add_op(ReturnOp(result))
    return ModuleOp([FuncOp("main", (block.arg_types, [result.type]), Region(block))]), given


class Timing(NamedTuple):
    seconds: float
    floor: float


@dataclass(frozen=True)
class Case:
    kind: str
    sizes: tuple[int, ...]
    way: str

    @staticmethod
    def parse(text):
        kind, sizes, way = text.split(":")
        if kind not in KINDS or way not in KINDS[kind].ways:
            raise ValueError(text)
        return Case(kind, tuple(map(int, sizes.split("x"))), way)

    def __str__(self):
        return f"{self.kind}:{'x'.join(map(str, self.sizes))}:{self.way}"

    @property
    def operations(self):
        return KINDS[self.kind].operations(self.sizes)

    @property
    def shapes(self):
        return KINDS[self.kind].shapes(*self.sizes)

    def neighbours(self, rng):
        """Returns the nearby cases. A size below 32 is not rounded, as that would be far off."""
        axis = rng.randrange(len(self.sizes))
        nudged = [
            tuple(max(n + step * (a == axis), 1) for a, n in enumerate(self.sizes))
            for step in (-1, 1)
        ]
        rounded = [
            tuple(n if n <= 32 else rounding(n) for n in self.sizes)
            for rounding in (lambda n: 64 * round(n / 64), power_of_two)
        ]
        others = dict.fromkeys(x for x in (*nudged, *rounded) if x != self.sizes)
        return [replace(self, sizes=sizes) for sizes in others]

    def prepared(self):
        """Returns a call of the compiled function, and all its operands."""
        kind, rng = KINDS[self.kind], np.random.default_rng(0)
        arrays = [rng.random(shape, np.float32) for shape in self.shapes]
        if self.way == "symbolic":
            return partial(fusec.jit(kind.on_arrays), *arrays), arrays
        module, given = _module(kind.on_tensors, arrays, self.way == "constant")
        return partial(fusec.compile(module), *given), arrays

    def timed(self, budget):
        call, arrays = self.prepared()
        result = call()
        if not self.kind.startswith("conv"):
            np.testing.assert_allclose(result, KINDS[self.kind].on_arrays(*arrays), rtol=1e-3)
        seconds = min(seconds_per_call(call, budget / 2) for _ in range(2))
        read, multiply_adds = (
            sum(x.nbytes for x in arrays),
            self.operations * ("sum" not in self.kind),
        )
        return Timing(
            seconds, floor_seconds(read, result.nbytes, self.operations, "cpu", multiply_adds)
        )


def drawn(rng, kinds):
    """Returns a case whose sizes are uniform in their logarithms."""
    name = rng.choice(kinds)
    kind = KINDS[name]
    while True:
        sizes = tuple(int(most ** rng.random()) for most in kind.largest)
        case = Case(name, sizes, rng.choice(kind.ways))
        elements = sum(map(math.prod, case.shapes)) + math.prod(sizes[:-1])
        if LEAST_OPERATIONS <= case.operations <= MOST_OPERATIONS and elements <= MOST_ELEMENTS:
            return case


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", type=Case.parse, help="to time instead of random ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="the number of shapes to draw")
    parser.add_argument("--only", default="", help="a regular expression for the kinds")
    parser.add_argument("--seconds", type=float, default=0.1, help="spent on timing each case")
    parser.add_argument("--alone", action="store_true", help="time no neighbours")
    options = parser.parse_args()
    rng, kinds = random.Random(options.seed), [*filter(re.compile(options.only).search, KINDS)]
    cases = options.cases or [drawn(rng, kinds) for _ in range(options.count)]
    shares, cliffs, slow = [], [], []
    for case in cases:
        group = [case] if options.alone else [case, *case.neighbours(rng)]
        timings = {each: each.timed(options.seconds) for each in group}
        share = {each: timing.floor / timing.seconds for each, timing in timings.items()}
        worst, best = min(group, key=share.get), max(group, key=share.get)
        shares.append(share[case])
        cells = format_seconds(timings[case].seconds), f"{share[case]:.0%} of the floor"
        print(f"{case!s:44}{cells[0]:>9}{cells[1]:>20}", flush=True)
        # Time goes by operations only while they bound it, so the floor is the measure of work.
        if (ratio := share[best] / share[worst]) >= CLIFF:
            cliffs.append((ratio, f"{worst!s:44}{ratio:.1f}x slower than {best}"))
        if share[case] < FAR_FROM_FLOOR:
            slow.append((-share[case], f"{case!s:44}{cells[1]}"))
    for title, found in {"Slower than a neighbour": cliffs, "Far from the floor": slow}.items():
        lines = (line for _, line in sorted(found, reverse=True))
        print(f"\n{title}: {len(found)} of {len(cases)}", *lines, sep="\n")
    mean = math.exp(sum(map(math.log, shares)) / len(shares))
    print(f"\nGeometric mean: {mean:.0%} of the floor")


if __name__ == "__main__":
    main()
