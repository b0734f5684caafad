"""Times whole ONNX models in fusec, onnxruntime and OpenVINO, all in float32.

    python benchmarks/inference.py [--only PATTERN] [--peers NAME ...]

It needs Linux and the `bench` extra. docs/performance.md explains the method and the columns.
"""

import argparse
import ctypes
import gc
import os
import re
import statistics
import tempfile
import time
from functools import partial

import models
import numpy as np
from processes import Process, resident_bytes

from fusec.stopwatch import format_seconds, seconds_per_call

TEXTS = [(1, 16), (1, 77), (1, 128), (1, 512), (8, 16), (8, 77), (8, 128)]
CASES = {
    "minilm": TEXTS,
    "distilgpt2": TEXTS,
    "resnet-50": [(1, 224), (8, 224)],
    "piper": [(1, 9), (1, 101)],
    "kokoro": [(1, 6), (1, 50)],
}


def _fusec(threads):
    import onnx  # noqa: F401

    import fusec.onnx

    return lambda path: partial(fusec.onnx.InferenceSession(path).run, None)


def _onnxruntime(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return lambda path: partial(onnxruntime.InferenceSession(path, options).run, None)


def _openvino(threads):
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
    }

    def load(path):
        request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
        return partial(request.infer, share_inputs=True, share_outputs=True)

    return load


LOADERS = {"fusec": _fusec, "onnxruntime": _onnxruntime, "openvino": _openvino}
PEERS = list(LOADERS)[1:]


class Runtime:
    def __init__(self, name, threads):
        self.name = name
        self.loader = LOADERS[name](threads)

    def load(self, path, feeds):
        """Returns the time until there is a first result, and the memory that then stays in use."""
        baseline, started = resident_bytes(), time.perf_counter()
        self.run = self.loader(str(path))
        self.run(feeds)
        seconds = time.perf_counter() - started
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return seconds, resident_bytes() - baseline

    def prepare(self, feeds):
        self.feeds = feeds
        result = self.run(feeds)[0]
        return result.ravel()[:: max(result.size // 100_000, 1) | 1].copy()

    def floor(self):
        """Returns the floor for the arithmetic that fusec counts."""
        from fusec.floor import floor_seconds, operations_in_call

        operations = operations_in_call(*self.run.func.__self__.compiled_for(self.feeds))
        return floor_seconds(0, 0, operations, "cpu", operations)

    def time(self, budget):
        return seconds_per_call(partial(self.run, self.feeds), budget)


def start(name, options, **environment):
    environment["FUSEC_NUM_THREADS"] = str(options.threads)
    return Process(partial(Runtime, name, options.threads), environment)


def median_times(processes, options):
    rounds = [
        [each.ask("time", options.budget) for each in processes.values()]
        for _ in range(options.rounds)
    ]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def measure(model, cases, options, cache):
    """Prints a row for each case, and yields its speed-up."""
    path, first = models.model_path(model), models.feeds(model, *cases[0])
    weights = sum(file.stat().st_size for file in path.parent.iterdir())
    processes = {}
    try:
        for title in ("fusec, cold", "fusec", *options.peers):
            processes[title] = start(title.partition(",")[0], options, FUSEC_CACHE_DIR=cache)
            seconds, memory = processes[title].ask("load", path, first)
            print(f"{model} in {title}: first result in {format_seconds(seconds)},", end=" ")
            print(f"memory {memory / weights:.2f}x the file's {weights / 1e6:.0f} MB")
        processes.pop("fusec, cold").process.kill()
        for case in cases:
            feeds = models.feeds(model, *case)
            ours, *theirs = (each.ask("prepare", feeds) for each in processes.values())
            for result in theirs:
                assert ours.shape == result.shape
                if (tolerance := models.MODELS[model].tolerance) is not None:
                    np.testing.assert_allclose(ours, result, 0, tolerance * np.abs(result).max())
            times = median_times(processes, options)
            speedup = min(times[1:], default=np.nan) / times[0]
            cells = (f"{n} {format_seconds(t):>8}" for n, t in zip(processes, times, strict=True))
            ratios = (
                f"{speedup:.2f}x",
                f"{processes['fusec'].ask('floor') / times[0]:.0%} of the floor",
            )
            print(f"  {case[0]}x{case[1]:<5}", *cells, *ratios, sep="   ", flush=True)
            yield speedup
    finally:
        for each in processes.values():
            each.process.kill()


def argument_parser(doc, row):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--only", default="", help=f"a regular expression for rows, as '{row}'")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds of timing in a round")
    return parser


def use_cores(count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def chosen_sizes(options, title, sizes):
    return [(b, n) for b, n in sizes if re.search(options.only, f"{title} {b}x{n}")]


def print_summary(options, speedups):
    if options.peers and speedups:
        mean, worst = statistics.geometric_mean(speedups), min(speedups)
        print(f"\n{mean:.2f}x the faster peer (geometric mean), worst {worst:.2f}x")


def main():
    options = argument_parser(__doc__, "minilm 8x128").parse_args()
    use_cores(options.threads)
    speedups = []
    for model, cases in CASES.items():
        if chosen := chosen_sizes(options, model, cases):
            with tempfile.TemporaryDirectory() as cache:
                speedups += measure(model, chosen, options, cache)
    print_summary(options, speedups)


if __name__ == "__main__":
    main()
