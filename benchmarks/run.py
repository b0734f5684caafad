"""Times fusec beside its peers, on the same data and the same number of threads.

    python benchmarks/run.py [--target cuda] [--suite NAME] [--only PATTERN] [--json FILE]

It needs Linux and the `bench` extra. docs/performance.md explains the method and the columns.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from functools import partial

import numpy as np
from contenders import OURS, PEERS, WORKLOADS, Contender, applies
from processes import Process

from fusec.stopwatch import format_seconds

NEAR_FLOOR = 0.85
ON_A_GPU = {"only": "memory|32x256x56|32x56x56|fill_mul small", "peers": PEERS[:3], "minutes": 9}
"""The default options on a GPU, which only the largest cases keep busy."""


def check(name, actual, expected, workload):
    summary, tolerance = workload.summary, workload.tolerance
    for pair in zip(actual, expected, strict=True):
        got, wanted = map(summary, pair) if summary else pair
        if not np.allclose(got, wanted, tolerance, tolerance * np.abs(wanted).mean()):
            raise SystemExit(f"{name} is wrong by {np.abs(got - wanted).max()}")


def measure(processes, workload, size, options):
    *_, expected = processes["reference"].ask("prepare", workload.name, size)
    processes["reference"].ask("release")
    names = [name for name in processes if name != "reference" and applies(name, workload)]
    row = {"workload": workload.name, "suite": workload.suite, "size": size}
    row |= {"first_call": {}, "memory": {}}
    for name in names:
        first, memory, results = processes[name].ask("prepare", workload.name, size)
        check(f"{name} on {workload.name} {size}", results, expected, workload)
        row["first_call"][name], row["memory"][name] = first, memory
    rounds = [
        {n: processes[n].ask("time", options.budget) for n in names} for _ in range(options.rounds)
    ]
    row["seconds"] = {name: statistics.median(each[name] for each in rounds) for name in names}
    row["floor"] = processes["fusec"].ask("floor")
    for name in names:
        processes[name].ask("release")
    return row


def speedup(row):
    peers = [row["seconds"][name] for name in PEERS if name in row["seconds"]]
    return min(peers, default=np.nan) / row["seconds"]["fusec"]


def of_floor(row):
    return row["floor"] / row["seconds"]["fusec"]


def print_row(cells):
    name, size, *rest = cells
    print(f"{name:25}{size:>15}" + "".join(f"{cell:>10}" for cell in rest), flush=True)


def show(row, names):
    times = [format_seconds(row["seconds"][n]) if n in row["seconds"] else "-" for n in names]
    ratios = f"{speedup(row):.2f}x", format_seconds(row["floor"]), f"{of_floor(row):.0%}"
    memory = "-" if (added := row["memory"]["fusec"]) is None else f"{added / 1e6:.1f} MB"
    costs = format_seconds(row["first_call"]["fusec"]), memory
    print_row([row["workload"], row["size"], *times, *ratios, *costs])


def summarize(suite, rows):
    ratios = [speedup(row) for row in rows]
    met = sum(speedup(row) >= 2 or of_floor(row) >= NEAR_FLOOR for row in rows)
    print(
        f"\n{suite}: {statistics.geometric_mean(ratios):.2f}x the fastest peer (geometric mean of "
        f"{len(rows)}), worst {min(ratios):.2f}x; {met} are at 2x or within 15% of the floor"
    )
    for name in (*OURS, "backend", *PEERS):
        if timed := [row for row in rows if name in row["seconds"]]:
            slower = statistics.geometric_mean(
                r["seconds"][name] / r["seconds"]["fusec"] for r in timed
            )
            # Later sizes of a workload reuse its kernels, so only the first is a cold start.
            cold = {row["workload"]: row["first_call"][name] for row in reversed(timed)}
            first = statistics.median(cold.values())
            theirs, ours = (sum(r["memory"][n] or 0 for r in timed) for n in (name, "fusec"))
            memory = f"{theirs / ours:.2f}x its peak memory, " if ours else ""
            print(
                f"  {name:9} {slower:5.2f}x fusec's time, {memory}"
                f"median first call {format_seconds(first)}"
            )


def environment(name, options, folder):
    threads = ("FUSEC", "OMP", "NUMBA", "NUMEXPR")
    caches = ("FUSEC", "TORCHINDUCTOR", "TRITON")
    return {
        **{f"{prefix}_NUM_THREADS": str(options.threads) for prefix in threads},
        **{f"{prefix}_CACHE_DIR": f"{folder}/{name}" for prefix in caches},
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "JAX_PLATFORMS": options.target,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", choices=sorted({w.suite for w in WORKLOADS.values()}))
    parser.add_argument("--only", default="", help="a regular expression for 'workload size'")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--backend", action="store_true", help="also fusec through torch.compile")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0.08, help="seconds of timing in a round")
    parser.add_argument("--json", help="also write every figure to this file")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--minutes", type=float, default=np.inf, help="start no case after this")
    if parser.parse_args().target == "cuda":
        parser.set_defaults(**ON_A_GPU)
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes

    names, rows = [*OURS, *["backend"] * options.backend, *options.peers], []
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    with tempfile.TemporaryDirectory() as empty:
        processes = {
            name: Process(
                partial(Contender, name, options.target), environment(name, options, empty)
            )
            for name in (*names, "reference")
        }
        try:
            print_row(
                ["workload", "size", *names, "speed-up", "floor", "of floor", "1st call", "memory"]
            )
            for workload in WORKLOADS.values():
                for size in workload.sizes:
                    chosen = re.search(options.only, f"{workload.name} {size}")
                    if not chosen or options.suite not in (None, workload.suite):
                        continue
                    if time.monotonic() > deadline:
                        print_row([workload.name, size, "out of time"])
                    else:
                        rows.append(measure(processes, workload, size, options))
                        show(rows[-1], names)
        finally:
            for process in processes.values():
                process.process.kill()
    for suite in dict.fromkeys(row["suite"] for row in rows if options.peers):
        summarize(suite, [row for row in rows if row["suite"] == suite])
    if options.json:
        with open(options.json, "w") as file:
            json.dump(rows, file, indent=1)


if __name__ == "__main__":
    sys.exit(main())
