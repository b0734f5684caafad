"""Times loops of stencils on grids that outgrow the caches, beside parallel loops in numba.

    python benchmarks/stencils.py [PATTERN] [--steps N]

fusec gets the NumPy program as it is. numba gets loops over the elements, with `prange` on the
outermost, and swaps its buffers where NumPy's program makes a new one. Both give the same bits.
"""

import argparse
import re
import time
import zlib
from functools import partial

import numpy as np
from processes import Process, add_while_timing, timing

from fusec.stopwatch import format_seconds

IN = slice(1, -1)
ROUNDS = 2


def jacobi_1d(steps, a, b):
    for _ in range(steps // 2):
        b[IN] = (a[:-2] + a[IN] + a[2:]) * 0.25
        a[IN] = (b[:-2] + b[IN] + b[2:]) * 0.25


def heat_2d(steps, u):
    for _ in range(steps):
        u[IN, IN] += 0.1 * (u[:-2, IN] + u[2:, IN] + u[IN, :-2] + u[IN, 2:] - 4 * u[IN, IN])


def heat_3d(steps, u):
    for _ in range(steps):
        across = u[:-2, IN, IN] + u[2:, IN, IN] + u[IN, :-2, IN] + u[IN, 2:, IN]
        u[IN, IN, IN] = 0.125 * (across + u[IN, IN, :-2] + u[IN, IN, 2:]) + 0.25 * u[IN, IN, IN]


def maxwell_2d(steps, e, hx, hy):
    for _ in range(steps):
        hx[:, :-1] -= 0.5 * (e[:, 1:] - e[:, :-1])
        hy[:-1] += 0.5 * (e[1:] - e[:-1])
        e[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])


def periodic_2d(steps, u):
    for _ in range(steps):
        u[:] = 0.25 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1))


def _numba_versions():
    from numba import njit, prange

    parallel = partial(njit, parallel=True)

    @parallel
    def line(a, b):
        for i in prange(len(a) - 2):
            b[i + 1] = (a[i] + a[i + 1] + a[i + 2]) * 0.25

    @parallel
    def plane(u, v):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                v[i, j] = u[i, j] + 0.1 * (around - 4 * u[i, j])

    @parallel
    def box(u, v):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    across = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    v[i, j, k] = (
                        0.125 * (across + u[i, j, k - 1] + u[i, j, k + 1]) + 0.25 * u[i, j, k]
                    )

    @parallel
    def torus(u, v):
        rows, last = u.shape[0], u.shape[1] - 1
        for i in prange(rows):
            above, below, row = u[(i + rows - 1) % rows], u[(i + 1) % rows], u[i]
            v[i, 0] = 0.25 * (above[0] + below[0] + row[last] + row[1])
            for j in range(1, last):
                v[i, j] = 0.25 * (above[j] + below[j] + row[j - 1] + row[j + 1])
            v[i, last] = 0.25 * (above[last] + below[last] + row[last - 1] + row[0])

    @parallel
    def fields(steps, e, hx, hy):
        rows, columns = e.shape
        for _ in range(steps):
            for i in prange(rows):
                for j in range(columns - 1):
                    hx[i, j] -= 0.5 * (e[i, j + 1] - e[i, j])
                for j in range(columns if i < rows - 1 else 0):
                    hy[i, j] += 0.5 * (e[i + 1, j] - e[i, j])
            for i in prange(1, rows):
                for j in range(1, columns):
                    e[i, j] += 0.5 * (hy[i, j] - hy[i - 1, j] - hx[i, j] + hx[i, j - 1])

    def alternating(step, steps, u, v=None):
        v = u.copy() if v is None else v
        for _ in range(steps // 2):
            step(u, v)
            step(v, u)

    steps = {jacobi_1d: line, heat_2d: plane, heat_3d: box, periodic_2d: torus}
    return {plain: partial(alternating, x) for plain, x in steps.items()} | {maxwell_2d: fields}


CASES = {
    jacobi_1d: [(10_000_019,)] * 2,
    heat_2d: [(4001, 4003)],
    heat_3d: [(251, 257, 263)],
    maxwell_2d: [(2501, 2503)] * 3,
    periodic_2d: [(4001, 4003)],
}


class Contender:
    def __init__(self, name):
        self.name = name
        if name == "numba":
            self.version_of = _numba_versions().__getitem__
        else:
            import fusec

            self.version_of = partial(fusec.jit, strict=True)

    def prepare(self, plain, steps):
        """Makes a first call, and returns a checksum of its results."""
        drawn = np.random.default_rng(0)
        self.arrays = [drawn.random(shape) for shape in CASES[plain]]
        self.call = partial(self.version_of(plain), steps, *self.arrays)
        self.call()
        return [zlib.crc32(x) for x in self.arrays]

    def time(self):
        start = time.perf_counter()
        self.call()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--steps", type=int, default=100, help="an even number")
    add_while_timing(parser)
    options = parser.parse_args()
    processes = [Process(partial(Contender, name), {}) for name in ("numba", "fusec")]
    try:
        for plain in (x for x in CASES if re.search(options.pattern, x.__name__)):
            theirs, ours = (x.ask("prepare", plain, options.steps // 2 * 2) for x in processes)
            if ours != theirs:
                raise SystemExit(f"the results of {plain.__name__} differ")
            with timing(options.while_timing, processes):
                rounds = [[x.ask("time") for x in processes] for _ in range(ROUNDS)]
            peer, own = map(min, zip(*rounds, strict=True))
            megabytes = 8 * sum(map(np.prod, CASES[plain])) / 1e6
            times = f"numba {format_seconds(peer):>8}  fusec {format_seconds(own):>8}"
            print(f"{plain.__name__:12} {megabytes:4.0f} MB  {times}  {peer / own:.1f}x")
    finally:
        for each in processes:
            each.process.kill()


if __name__ == "__main__":
    main()
