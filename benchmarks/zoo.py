"""Times a zoo of architectures: trained and run through torch, and run through ONNX.

    python benchmarks/zoo.py [--only PATTERN] [--peers NAME ...] [--json FILE] [--models FILE]
                             [--precision f32|bf16|autocast] [--freeze]

It needs Linux, a C++ compiler for Inductor, and the `bench` extra. docs/torch.md has the method.
"""

import argparse
import importlib
import json
import os
import re
import runpy
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import inference
import numpy as np
import torch
import transformers
from processes import Process, add_while_timing, timing
from zoo_contenders import Exporter, OnnxContender, TorchContender

from fusec.stopwatch import format_seconds

TORCH_PEERS = ["eager", "inductor"]
PEERS = {"training": TORCH_PEERS, "inference": [*TORCH_PEERS, "frozen"], "onnx": inference.PEERS}
TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-2
"""The error that is allowed, as a share of a tensor's root mean square.

A gradient needs more, since a rounding that moves an input across a ReLU's kink changes it.
"""
NOTABLE, SLOW = 0.03, 0.3
"""A kernel is flagged if it takes this share of a step, at under this share of its floor."""


def _size(x):
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def check(ours, expected, rounded=None):
    """Raises an error unless the result and every gradient agree with eager's in float32.

    `rounded` is what eager gives in a lower precision, twice whose error is allowed too.
    """
    if ours.keys() != expected.keys():
        raise RuntimeError(f"only one side has a gradient for {ours.keys() ^ expected.keys()}")
    # A gradient that is 0 in exact arithmetic, such as a bias's before a norm, is all rounding.
    noise = 1e-3 * max((_size(x) for name, x in expected.items() if name != "result"), default=0)
    for name, x in expected.items():
        error, size = _size(ours[name] - x), _size(x)
        allowed = TOLERANCE * size if name == "result" else GRADIENT_TOLERANCE * (size + noise)
        allowed += 2 * _size(rounded[name] - x) if rounded else 0
        if not error <= allowed:
            raise RuntimeError(f"{name} is wrong by {error:.2g}, at a size of {size:.2g}")


def measure(name, architecture, mode, options, stack):
    """Returns the figures for one architecture in one mode."""
    caches = options.caches or stack.enter_context(tempfile.TemporaryDirectory())
    environment = {
        "FUSEC_CACHE_DIR": str(Path(caches, "fusec")),
        "FUSEC_NUM_THREADS": str(options.threads),
        "TORCHINDUCTOR_CACHE_DIR": str(Path(caches, "inductor")),
    }

    def start(kind, *arguments):
        process = Process(partial(kind, *arguments), environment, "fork")
        stack.callback(process.process.kill)
        return process

    peers = [each for each in options.peers if each in PEERS[mode]]
    if mode == "onnx":
        path, feeds, expected = start(Exporter, architecture).ask("export", name)
        kind, arguments, others = OnnxContender, (path, feeds), []
    else:
        trains = mode == "training"
        kind, arguments = TorchContender, (architecture, trains, options.precision, options.freeze)
        # `aot_eager` compiles nothing, so its first step is what any back end's starts from.
        others = ["eager", *(["aot_eager"] if "inductor" in peers or options.tracing else [])]
    processes, figures, samples = {}, {}, {}
    for each in dict.fromkeys(["fusec", *peers, *others]):
        processes[each] = start(kind, each, *arguments, options.threads)
        wall, spent, samples[each] = processes[each].ask("first_step")
        figures[each] = {"first_step": wall, "first_step_cpu": spent}
    if mode == "onnx" or options.precision == "f32":
        check(samples["fusec"], expected if mode == "onnx" else samples["eager"])
    else:
        exact = start(kind, "eager", architecture, trains, "f32", False, options.threads)
        check(samples["fusec"], exact.ask("first_step")[2], samples["eager"])

    timed = {each: processes[each] for each in ("fusec", *peers)}
    for each, process in timed.items() if mode != "onnx" else ():
        figures[each]["peak_bytes"] = process.ask("peak_memory")
    with timing(options.while_timing, timed.values()):
        rounds = [
            [process.ask("time", options.budget) for process in timed.values()]
            for _ in range(options.rounds)
        ]
        rows = timed["fusec"].ask("kernels")
    times = [*map(statistics.median, zip(*rounds, strict=True))]
    for each, seconds in zip(timed, times, strict=True):
        figures[each]["seconds"] = seconds
    speedup = min(times[1:]) / times[0] if peers else None
    kernels, in_torch = [x for x in rows if x["target"] != "torch"], Counter()
    for row in (x for x in rows if x["target"] == "torch"):
        in_torch[row["title"].removeprefix("in torch: ").removeprefix("aten.")] += row["seconds"]
    return {"speedup": speedup, "contenders": figures, "in_torch": in_torch, "kernels": kernels}


def is_flagged(kernel, step):
    return kernel["seconds"] > NOTABLE * step and kernel["floor"] < SLOW * kernel["seconds"]


def show(case, listed):
    figures, step = case["contenders"], case["contenders"]["fusec"]["seconds"]
    print(f"{case['speedup']:.2f}x" if case["speedup"] else "")
    tracing = figures.get("aot_eager", {}).get("first_step")
    for name, each in figures.items():
        if "seconds" in each:
            cells = [f"{name:12}{format_seconds(each['seconds']):>8}"]
            cells += [f"peak {each['peak_bytes'] / 1e6:4.0f} MB"] if "peak_bytes" in each else []
            cells += [f"first step {each['first_step']:5.1f} s"]
            if tracing and name != "eager":
                cells[-1] += f", of which {each['first_step'] - tracing:.1f} s beyond tracing"
            print("", *cells, sep="   ")
    if (total := sum(case["in_torch"].values())) > NOTABLE * step:
        ops = (f"{op} {format_seconds(t)}" for op, t in case["in_torch"].items() if t > step / 100)
        print(f"   in torch    {format_seconds(total):>8}  ", ", ".join(ops))
    if seconds := sum(x["seconds"] for x in case["kernels"]):
        floor = sum(min(x["floor"], x["seconds"]) for x in case["kernels"])
        print(f"   in kernels  {format_seconds(seconds):>8}   {floor / seconds:4.0%} of the floor")
    for rank, kernel in enumerate(case["kernels"]):
        if (flagged := is_flagged(kernel, step)) or rank < listed:
            seconds, floor = kernel["seconds"], kernel["floor"]
            cells = f"{format_seconds(seconds):>8}", f"{floor / seconds:4.0%} of the floor"
            shapes = ", ".join(kernel["products"] or kernel["reads"][:2])
            print(f"   {'SLOW' if flagged else '':9}", *cells, kernel["title"], shapes, sep="   ")


def summarise(cases):
    print()
    for mode in PEERS:
        ratios = {x["model"]: x["speedup"] for x in cases if x["mode"] == mode and x.get("speedup")}
        if ratios:
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
            slower = sum(ratio < 1 for ratio in ratios.values())
            print(f"{mode}: {mean:.2f}x the faster peer (geometric mean of {len(ratios)}),", end="")
            print(f" {slower} slower, worst {ratios[worst]:.2f}x ({worst})")
    if failed := [f"{x['model']} {x['mode']}" for x in cases if "error" in x]:
        sys.exit(f"failed: {', '.join(failed)}")


def import_everything(peers):
    """Imports what the forked contenders share, and has Dynamo do its one-time work.

    It runs on one thread, since OpenMP's threads would not survive a fork.
    """
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    has_inductor = "inductor" in peers or "frozen" in peers
    modules = ["fusec.api.torch.backend", "fusec.onnx", "numba", "torch.onnx"]
    for name in [*modules, *(["torch._inductor.compile_fx"] if has_inductor else [])]:
        importlib.import_module(name)
    layer = torch.nn.Linear(2, 2)
    torch.compile(layer, backend="aot_eager")(torch.ones(2)).sum().backward()
    torch.optim.SGD(layer.parameters()).step()


def main():
    peers = [*TORCH_PEERS, *inference.PEERS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--only", default="", help="a regular expression for 'bert training|inference|onnx'")
    add("--peers", nargs="*", choices=[*peers, "frozen"], default=peers)
    add("--models", default=Path(__file__).with_name("zoo_models.py"), help="a file with `MODELS`")
    add("--precision", choices=["f32", "bf16", "autocast"], default="f32", help="of torch's modes")
    add("--freeze", action="store_true", help="freeze fusec's weights in inference")
    add("--json", type=Path, help="a file for every figure")
    add("--kernels", type=int, default=0, help="how many to list, by the time lost to the floor")
    add("--tracing", action="store_true", help="time tracing alone, even without Inductor")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=3)
    add("--budget", type=float, default=0.2, help="seconds of timing in a round")
    add("--caches", help="a folder that keeps both compilers' caches between runs")
    add_while_timing(parser)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    import_everything(options.peers)
    cases = []
    for name, architecture in runpy.run_path(str(options.models))["MODELS"].items():
        exports = architecture.exports and options.precision == "f32"
        modes = [mode for mode in PEERS if mode != "onnx" or exports]
        for mode in (mode for mode in modes if re.search(options.only, f"{name} {mode}")):
            print(f"{name} {mode}: ", end="", flush=True)
            cases.append(case := {"model": name, "mode": mode})
            try:
                with torch.device("meta"):
                    architecture.build()  # This imports its modules once for all the contenders.
                with ExitStack() as stack:
                    case |= measure(name, architecture, mode, options, stack)
                show(case, options.kernels)
            except (RuntimeError, EOFError) as error:
                case["error"] = str(error) or "a contender crashed"
                print("FAILED:", case["error"])
            sys.stdout.flush()
            if options.json:
                options.json.write_text(json.dumps(cases, indent=1))
    summarise(cases)


if __name__ == "__main__":
    main()
