"""Times NPBench's NumPy kernels, unchanged, under `@fusec.jit` and beside its other versions.

    python benchmarks/npbench.py CHECKOUT [KERNEL ...] [--presets S M] [--store FOLDER]

CHECKOUT is a copy of github.com/spcl/npbench. It needs Linux and the `bench` extra.
docs/performance.md has the method.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from npbench_contenders import PEERS, Contender, FusecContender, JaxContender, Kernel
from processes import Process, add_while_timing, timing

from fusec.stopwatch import format_seconds

FAR_BEHIND = 5
"""A peer that takes this many times as long as the fastest is left out of later presets."""
SLOWER = 0.9


def start(name, kernel, options, stack, **environment):
    kinds = {"fusec": FusecContender, "jax": JaxContender}
    kind = kinds.get(name.partition("-")[0], Contender)
    process = Process(partial(kind, name, kernel, options.limit), environment)
    stack.callback(process.process.kill)
    return process


def measure(process, folder, options):
    """Returns a contender's figures for the case in the folder, or why it has none."""
    figures = {}
    try:
        figures["first_call"], figures["first_call_cpu"] = process.ask("first_call", folder)
        if options.budget:
            with timing(options.while_timing, [process]):
                figures["seconds"] = process.ask("time", options.budget)
    except (RuntimeError, EOFError, OSError) as error:
        figures["error"] = describe(error, process)
    return figures


def describe(error, process):
    if isinstance(error, RuntimeError):
        return str(error).splitlines()[0][:200]
    process.process.join()
    is_late = -process.process.exitcode in (signal.SIGPROF, signal.SIGALRM)
    return "over the time limit" if is_late else f"crashed with {process.process.exitcode}"


def times(peers):
    return {name: each["seconds"] for name, each in peers.items() if "seconds" in each}


def measure_peers(kernel, options):
    """Returns the peers' figures for each preset, and measures those that the store lacks."""
    presets, left_out = {}, {}
    with ExitStack() as stack:
        processes = {}  # A peer keeps its process, so that it compiles once for all presets.

        def process(name):
            if name not in processes:
                processes[name] = start(name, kernel, options, stack)
            return processes[name]

        for preset in options.presets:
            folder = options.store / kernel.name / preset
            if not (folder / "written.pickle").exists():
                folder.mkdir(parents=True, exist_ok=True)
                process("numpy").ask("make_case", preset, folder)
            saved = folder / "peers.json"
            peers = presets[preset] = json.loads(saved.read_text()) if saved.exists() else {}
            for name in options.peers:
                if name not in peers and kernel.has(name):
                    peers[name] = left_out.get(name) or measure(process(name), folder, options)
                    saved.write_text(json.dumps(peers, indent=1))
                    if "seconds" in peers[name]:
                        process(name).ask("release")
                    elif name in processes:
                        processes.pop(name).process.kill()
            for name, each in peers.items():
                if "seconds" not in each:
                    left_out[name] = each
                elif each["seconds"] > FAR_BEHIND * min(times(peers).values()):
                    left_out[name] = {"error": f"far behind at {preset}"}
    return presets


def measure_fusec(kernel, preset, options):
    with ExitStack() as stack:
        cache = options.cache or stack.enter_context(tempfile.TemporaryDirectory())
        process = start("fusec", kernel, options, stack, FUSEC_CACHE_DIR=cache)
        figures = measure(process, options.store / kernel.name / preset, options)
        try:
            if "error" not in figures:
                figures["breaks"], figures["is_unjitted"] = process.ask("breaks")
            for report in options.show if process.process.is_alive() else ():
                with timing(options.while_timing if report == "profile" else None, [process]):
                    print(process.ask(report))
        except (RuntimeError, EOFError) as error:
            figures.setdefault("error", describe(error, process))
    return figures


def show(case):
    ours, peers = case["fusec"], times(case["peers"])
    cells = [f"{case['kernel']:25}{case['preset']:2}"]
    if "first_call" in ours:
        cells.append(f"first {ours['first_call']:5.2f} s ({ours['first_call_cpu']:5.2f} of CPU)")
    if "seconds" in ours:
        cells.append(f"{format_seconds(ours['seconds']):>8}")
    for name in sorted(peers, key=peers.get)[: 1 if ours else None]:
        cells.append(f"{name:>14} {format_seconds(peers[name]):>8}")
    if "speedup" in case:
        cells.append(f"{case['speedup']:6.2f}x")
    if "error" in ours:
        cells.append(f"FAILED: {ours['error']}")
    elif ours.get("is_unjitted") or ours.get("breaks"):
        cells += ["UNJITTED" if ours["is_unjitted"] else "breaks", *ours["breaks"][:1]]
    print(*cells, sep="  ", flush=True)


def summarise(title, cases):
    right = [case for case in cases if "error" not in case["fusec"]]
    unjitted = sum(case["fusec"]["is_unjitted"] for case in right)
    print(f"{title}: {len(right)} of {len(cases)} right, {unjitted} of them unjitted")
    for key, name in ("first_call", "first call"), ("first_call_cpu", "its CPU time"):
        if seconds := {f"{x['kernel']} {x['preset']}": x["fusec"][key] for x in right}:
            median, worst = statistics.median(seconds.values()), max(seconds, key=seconds.get)
            print(f"   {name}: median {median:.2f} s, worst {seconds[worst]:.2f} s ({worst})")
    if ratios := {f"{x['kernel']} {x['preset']}": x["speedup"] for x in right if "speedup" in x}:
        mean = statistics.geometric_mean(ratios.values())
        print(f"   {mean:.2f}x the fastest peer (geometric mean of {len(ratios)})")
        slower = sorted((ratio, name) for name, ratio in ratios.items() if ratio < SLOWER)
        print(f"   under {SLOWER}x:", ", ".join(f"{n} {r:.2f}x" for r, n in slower) or "none")


def add_options(parser, presets, peers):
    add = parser.add_argument
    add("kernels", nargs="*", help="their names; all by default")
    add("--presets", nargs="+", choices=presets, default=presets[:2])
    add("--peers", nargs="*", choices=peers, default=peers, help="to time, unless stored")
    add("--store", type=Path, help="a folder that keeps inputs, NumPy's results and peers' times")
    add("--peers-only", action="store_true", help="list every peer's time, and leave fusec out")
    add("--show", nargs="+", choices=["profile", "explain", "ir"], default=[])
    add("--cache", help="a folder that keeps fusec's kernels; first calls are then not cold")
    add("--budget", type=float, default=0.2, help="seconds of timing; 0 only checks fusec")
    add("--limit", type=float, default=60, help="seconds of CPU time for a first call")
    add("--json", type=Path, help="a file for every figure")
    add_while_timing(parser)


def finish_options(parser, options, known):
    if unknown := set(options.kernels) - set(known):
        parser.error(f"no kernel is called {', '.join(unknown)}; there are {', '.join(known)}")
    options.kernels = options.kernels or known
    options.peers = options.peers if options.budget else []
    return options


def compare(kernels, options):
    cases, store = [], options.store
    for kernel in kernels:
        with tempfile.TemporaryDirectory() as scratch:
            options.store = store or Path(scratch)
            for preset, peers in measure_peers(kernel, options).items():
                ours = {} if options.peers_only else measure_fusec(kernel, preset, options)
                case = {"kernel": kernel.name, "preset": preset, "fusec": ours, "peers": peers}
                if "seconds" in ours and times(peers):
                    case["speedup"] = min(times(peers).values()) / ours["seconds"]
                show(case)
                cases.append(case)
        if options.json:
            options.json.write_text(json.dumps(cases, indent=1))
    if len(options.kernels) > 1 and not options.peers_only:
        for preset in options.presets if len(options.presets) > 1 else ():
            summarise(preset, [case for case in cases if case["preset"] == preset])
        summarise("all", cases)
    if failed := [f"{x['kernel']} {x['preset']}" for x in cases if "error" in x["fusec"]]:
        sys.exit(f"failed: {', '.join(failed)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    add_options(parser, ["S", "M", "L", "paper"], [*PEERS])
    options = parser.parse_args()
    known = sorted(path.stem for path in options.checkout.glob("bench_info/*.json"))
    if not known:
        parser.error(f"{options.checkout} is no checkout of NPBench: it has no bench_info")
    finish_options(parser, options, known)
    compare([Kernel(options.checkout, name) for name in options.kernels], options)


if __name__ == "__main__":
    main()
