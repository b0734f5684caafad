"""Random loops of stencils, run in tiles of random sizes, and checked against NumPy bit for bit.

python tests/random_stencils.py FIRST COUNT
"""

import random
import sys
from unittest import mock

import numpy as np

import fusec
from fusec.costs import CostModel
from fusec.dialects.index import maximum, minimum
from fusec.programs.stored import Entry
from fusec.targets.cpu.schedule.time_tiles import geometry, tiling
from fusec.transforms import remarks

NAMES = "abc"


def _key(parts):
    return ", ".join(parts)


def _window(margin, shift, stride=1):
    return f"{margin + shift}:{(shift - margin) or ''}:{stride}"


def _interior(drawn, rank):
    margins = [drawn.choice([0, 1, 1, 2]) for _ in range(rank)]
    strides = [drawn.choice([1, 1, 1, 1, 2]) for _ in range(rank)]

    def window(name, moves):
        shifts = (drawn.randint(-n, n) * moves for n in margins)
        return f"{name}[{_key(map(_window, margins, shifts, strides))}]"

    terms = " + ".join(window(drawn.choice(NAMES), 1) for _ in range(drawn.randint(1, 3)))
    return f"{window(drawn.choice(NAMES), 0)} {drawn.choice(['=', '=', '-='])} ({terms}) * 0.3"


def _edge(drawn, rank):
    axis, name = drawn.randrange(rank), drawn.choice(NAMES)

    def at(position):
        return f"[{_key([':'] * axis + [str(position)])}]"

    to, source = drawn.choice([(0, 1), (-1, -2), (0, -2), (-1, 1), (2, 0)])
    value = drawn.choice([drawn.choice(NAMES) + at(source)] * 2 + ["pulse[t]", "clock"])
    return f"{name}{at(to)} = {value}"


def _rolled(drawn, rank):
    def term():
        shift = drawn.choice([-2, -1, 1])
        return f"np.roll({drawn.choice(NAMES)}, {shift}, {drawn.randrange(rank)})"

    return f"{drawn.choice(NAMES)} = ({term()} + {term()}) * 0.4"


def _other(drawn, rank):
    x, y, z = drawn.sample(NAMES, 3)
    point = _key(str(drawn.choice([0, 3, -2])) for _ in range(rank))
    inner = _key([drawn.choice([":-2", "2:", "1:-1"]) for _ in range(rank)])
    mode = drawn.choice(["constant", "edge", "wrap"])
    return drawn.choice(
        [
            f"{x}, {y} = {y}, {x}",
            f"{x}, {y}, {z} = {y}, {z}, {x}",
            f"{x}[{point}] += pulse[t]",
            f"trace[t] = {x}[{point}]",
            f"{x} = np.where({y} > 0.5, {x} * 0.9, {z} + clock)",
            f"{x} = np.pad({y}, 1, '{mode}')[{inner}] * 0.5 + {x} * 0.5",
            "clock = clock * 0.5 + pulse[t]",
            f"{x}[at] += pulse[t]",
            f"if t % 3 == 1: {x}[1:-1] += {y}[2:]",
            f"{x}[0] = 1 / (t - 100)",
        ]
    )


def source_of(drawn, rank):
    kinds = drawn.choices([_interior, _edge, _rolled, _other], [4, 2, 1, 4], k=drawn.randint(0, 4))
    lines = [kind(drawn, rank) for kind in (_interior, *kinds)]
    drawn.shuffle(lines)
    return "\n".join(
        [
            "def program(a, b, c, pulse, at):",
            "    a, b, c, trace, clock = a.copy(), b.copy(), c.copy(), pulse * 0, pulse[0]",
            "    for t in range(len(pulse)):",
            *(f"        {line}" for line in lines),
            "    return a, b, c, trace, clock",
        ]
    )


def _small_tiles(drawn):
    """Returns what chooses any geometry that is legal, however little it gains."""

    def choose(load, skews, define):
        first = skews[0]
        tasks = minimum(drawn.choice([2, 3, 5]), first.length // geometry.least_width(first))
        depth = geometry.legal_depth(drawn.choice([1, 2, 3, 7, 50]), skews, tasks)
        return geometry.Geometry(maximum(tasks, 1), depth, [drawn.randint(1, 20) for _ in skews])

    return choose


def run(seed):
    """Checks one program, and returns whether it was tiled."""
    drawn, values = random.Random(seed), np.random.default_rng(seed)
    rank = drawn.choice([1, 2, 2, 3])
    exec(source := source_of(drawn, rank), scope := {"np": np})
    shape = [drawn.randint(90, 130), drawn.randint(66, 80), drawn.randint(6, 9)][:rank]
    jitted = fusec.jit(scope["program"], strict=True)
    with (
        mock.patch.object(tiling, "choose_geometry", _small_tiles(drawn)),
        mock.patch.object(tiling._LoopTiler, "_require_gain", lambda *_: None),
        mock.patch.object(tiling, "overflow", lambda *_: seed % 2 - 1),
        mock.patch.object(CostModel, "operations_worth_a_nest", 1),
        mock.patch.multiple(Entry, read=lambda *_: None, write=lambda *_: None),
        remarks.collect() as said,
    ):
        for steps in (drawn.randint(17, 30), drawn.randint(31, 40)):
            given = *(values.random(shape) for _ in NAMES), values.random(steps), steps
            for ours, theirs in zip(jitted(*given), scope["program"](*given), strict=True):
                np.testing.assert_array_equal(ours, theirs, f"seed {seed}, {shape}:\n{source}")
    return bool(said.fired["TileSteps"])


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(run, range(first, first + count))), "of", count, "were tiled")
