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
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import on_gpu
from contenders import OURS, PEERS, WORKLOADS, Contender, applies
from processes import Process

from fusec.stopwatch import format_seconds

NEAR_FLOOR = 0.85
ON_A_GPU = {"only": " (memory|32x|tensors|200x256)|x30522", "peers": PEERS[:3], "minutes": 9}
"""The default options on a GPU, which only the largest cases keep busy."""


def mistake(actual, expected, workload):
    """Returns how the results differ from the expected ones, or None if they agree."""
    summary, tolerance = workload.summary, workload.tolerance
    for pair in zip(actual, expected, strict=True):
        got, wanted = map(summary, pair) if summary else pair
        if not np.allclose(got, wanted, tolerance, tolerance * np.abs(wanted).mean()):
            return f"is wrong by {np.abs(got - wanted).max()}"
    return None


def new_row(workload, size):
    row = {"workload": workload.name, "suite": workload.suite, "size": size}
    return row | {"first_call": {}, "memory": {}}


def measure(processes, workload, size, options):
    *_, expected = processes["reference"].ask("prepare", workload.name, size)
    processes["reference"].ask("release")
    names = [name for name in processes if name != "reference" and applies(name, workload)]
    row = new_row(workload, size)
    for name in names:
        first, memory, results = processes[name].ask("prepare", workload.name, size)
        if wrong := mistake(results, expected, workload):
            raise SystemExit(f"{name} on {workload.name} {size} {wrong}")
        row["first_call"][name], row["memory"][name] = first, memory
    rounds = [
        {n: processes[n].ask("time", options.budget) for n in names} for _ in range(options.rounds)
    ]
    row["seconds"] = {name: statistics.median(each[name] for each in rounds) for name in names}
    row["floor"] = processes["fusec"].ask("floor")
    for name in names:
        processes[name].ask("release")
    return row


def rows_on_cpu(start, names, cases, options, is_late):
    processes = {n: start(partial(Contender, n, "cpu"), n) for n in (*names, "reference")}
    return (measure(processes, *case, options) for case in cases if not is_late())


def rows_on_gpu(start, names, cases, options, is_late):
    """Yields a row for each case that fusec gets right. A contender that fails is left out."""
    workers = [start(on_gpu.Worker, "shared") for _ in range(max(options.threads - 1, 1))]
    contenders = {
        (workload.name, size): ["reference", *(n for n in names if applies(n, workload))]
        # Optimisers go first, since the peers compile them for longest.
        for workload, size in sorted(cases, key=lambda case: "tensors" not in case[1])
    }
    budget = options.budget * options.rounds
    for (name, size), found in on_gpu.measure_all(workers, contenders, budget, is_late):
        workload, expected = WORKLOADS[name], found.pop("reference")
        for contender, figures in list(found.items()):
            wrong = next((repr(x) for x in (expected, figures) if isinstance(x, Exception)), None)
            if wrong := wrong or mistake(figures["results"], expected["results"], workload):
                print(f"{contender} on {name} {size} {wrong}", flush=True)
                del found[contender]
        if "fusec" in found:
            columns = {c: {n: each[c] for n, each in found.items()} for c in ("seconds", "kernels")}
            yield new_row(workload, size) | columns | {"floor": found["fusec"]["floor"]}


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
    if "kernels" in row:
        ours = row["kernels"]["fusec"]
        costs = str(len(ours)), format_seconds(sum(seconds for _, seconds in ours))
    else:
        costs = format_seconds(row["first_call"]["fusec"]), f"{row['memory']['fusec'] / 1e6:.1f} MB"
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
            print(f"  {name:9} {slower:5.2f}x fusec's time{costs_of(name, timed)}")


def costs_of(name, rows):
    if not rows[0]["first_call"]:
        return ""
    # Later sizes of a workload reuse its kernels, so only the first is a cold start.
    cold = {row["workload"]: row["first_call"][name] for row in reversed(rows)}
    first = format_seconds(statistics.median(cold.values()))
    theirs, ours = (sum(row["memory"][n] for row in rows) for n in (name, "fusec"))
    memory = f", {theirs / ours:.2f}x its peak memory" if ours else ""
    return f"{memory}, median first call {first}"


def environment(name, options, folder):
    threads = ("FUSEC", "OMP", "NUMBA", "NUMEXPR")
    count = options.threads if options.target == "cpu" else 1
    caches = ("FUSEC", "TORCHINDUCTOR", "TRITON")
    return {
        **{f"{prefix}_NUM_THREADS": str(count) for prefix in threads},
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
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--minutes", type=float, default=np.inf, help="start no case after this")
    if parser.parse_args().target == "cuda":
        parser.set_defaults(**ON_A_GPU)
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes

    names, rows = [*OURS, *["backend"] * options.backend, *options.peers], []
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    cases = [
        (workload, size)
        for workload in WORKLOADS.values()
        for size in workload.sizes
        if re.search(options.only, f"{workload.name} {size}")
        and options.suite in (None, workload.suite)
    ]
    produce, costs = rows_on_cpu, ["1st call", "memory"]
    if options.target == "cuda":
        produce, costs = rows_on_gpu, ["launches", "busy"]
    with tempfile.TemporaryDirectory() as empty, ExitStack() as stack:

        def start(make, name):
            process = Process(make, environment(name, options, empty))
            stack.callback(process.process.kill)
            return process

        print_row(["workload", "size", *names, "speed-up", "floor", "of floor", *costs])
        for row in produce(start, names, cases, options, lambda: time.monotonic() > deadline):
            rows.append(row)
            show(row, names)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    compared = [row for row in rows if not np.isnan(speedup(row))]
    for suite in dict.fromkeys(row["suite"] for row in compared):
        summarize(suite, [row for row in compared if row["suite"] == suite])
    return (
        f"{missing} cases failed or ran out of time" if (missing := len(cases) - len(rows)) else 0
    )


if __name__ == "__main__":
    sys.exit(main())
