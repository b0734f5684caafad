"""Times a language model's prompt and each of its tokens, in fusec and onnxruntime.

    python benchmarks/onnx_generation.py [FILE ...] [--growing]

A file is f32, int8, int4, or the path of another export of SmolLM2 with a past. It needs Linux and
the `bench` extra. docs/generation.md explains the method and the columns.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import decoders
import inference
import numpy as np
import onnx
from processes import Process, add_while_timing, resident_bytes, timing

from fusec.stopwatch import format_seconds

PRODUCTS = {"MatMul", "MatMulInteger", "MatMulNBits", "Gemm"}
SCORED_TOKENS, SCORED_AT_ONCE = 1024, 128


def describe(path):
    """Returns the bytes of the weights that each token is multiplied by, and the model's ops."""
    graph = onnx.load(path, load_external_data=False).graph
    read = {name for node in graph.node if node.op_type in PRODUCTS for name in node.input}
    sizes = (
        math.prod(x.dims) * onnx.helper.tensor_dtype_to_np_dtype(x.data_type).itemsize
        for x in graph.initializer
        if x.name in read
    )
    return sum(sizes), {node.op_type for node in graph.node}


class Runtime:
    def __init__(self, name, threads):
        self.name, self.loader = name, inference.LOADERS[name](threads)

    def load(self, path, capacity, prompt):
        """Returns the wait for the first two tokens."""
        if self.name == "fusec":
            import fusec.onnx as library
        else:
            import onnxruntime as library
        self.baseline, started = resident_bytes(), time.perf_counter()
        self.decoder = decoders.Decoder(library, self.loader(path).func.__self__, capacity)
        self.generate(prompt, 2)
        return time.perf_counter() - started

    def generate(self, prompt, count):
        """Returns the times of the prompt and of the median token, and the tokens."""
        times, tokens = [time.perf_counter()], []
        for token in itertools.islice(self.decoder.greedy(prompt), count):
            times.append(time.perf_counter())
            tokens.append(token)
        return times[1] - times[0], np.median(np.diff(times[1:])), tokens

    def peak_memory(self):
        return resident_bytes("VmHWM") - self.baseline

    def perplexity(self, tokens):
        starts = range(0, len(tokens) - SCORED_AT_ONCE + 1, SCORED_AT_ONCE)
        pieces = (tokens[start : start + SCORED_AT_ONCE] for start in starts)
        return statistics.geometric_mean(map(self.decoder.perplexity, pieces))

    def floors(self, prompt, count, weights):
        """Returns the floors of the prompt's products, and of the bytes that a token must read."""
        import fusec
        from fusec.floor import floor_seconds

        with fusec.profile() as profile:
            self.decoder.start(prompt)
        cache = (len(prompt) + count // 2) * self.decoder.row_bytes
        products = sum(kernel.floor for kernel in profile.kernels if kernel.products)
        return products, floor_seconds(weights + cache, 0, 0, "cpu")


def measure(name, text, options, stack):
    path = str(decoders.decoder_path(name)) if name in decoders.WRITERS else name
    weights, ops = describe(path)
    capacity = options.capacity if "GroupQueryAttention" in ops and not options.growing else 0
    print(
        f"{name}, {weights / 1e6:.0f} MB in products, {'shared' if capacity else 'growing'} cache:"
    )
    folder = options.compiled or stack.enter_context(tempfile.TemporaryDirectory())
    environment = {"FUSEC_CACHE_DIR": folder, "FUSEC_NUM_THREADS": str(options.threads)}
    processes, waits = {}, {}
    for title in ("fusec, cold", "fusec", "onnxruntime"):
        process = Process(partial(Runtime, title.partition(",")[0], options.threads), environment)
        stack.callback(process.process.kill)
        waits[title] = process.ask("load", path, capacity, text[:17])
        processes[title] = process
    processes.pop("fusec, cold").process.kill()

    prompts = [text[: options.prompt + n] for n in range(options.rounds)]
    with timing(options.while_timing, processes.values()):
        rounds = [
            [x.ask("generate", p, options.tokens) for x in processes.values()] for p in prompts
        ]
        peaks = [x.ask("peak_memory") for x in processes.values()]
        middle = statistics.median_low(map(len, prompts))
        floors = processes["fusec"].ask("floors", text[:middle], options.tokens, weights)
    is_exact = not ops & {"MatMulInteger", "MatMulNBits"}
    if is_exact and any(ours[2] != theirs[2] for ours, theirs in rounds):
        raise RuntimeError(f"fusec's tokens are not onnxruntime's: {rounds}")
    times = np.median([[each[:2] for each in results] for results in rounds], 0)
    for (title, process), own, peak in zip(processes.items(), times, peaks, strict=True):
        cells = [
            f"{step} {format_seconds(seconds):>8} {f'{peer / seconds:.2f}x' * (title == 'fusec'):6}"
            for step, seconds, peer in zip(("prompt", "token"), own, times[1], strict=True)
        ]
        cells += f"peak {peak / 1e6:4.0f} MB", f"perplexity {process.ask('perplexity', text):.3f}"
        print(f"   {title:12}", *cells, f"first tokens {waits[title]:.1f} s", sep="  ")
    cells = [
        f"{step} {format_seconds(floor):>8} {floor / ours:<6.0%}"
        for step, floor, ours in zip(("prompt", "token"), floors, times[0], strict=True)
    ]
    print(f"   {'floor':12}", *cells, sep="  ")
    print(
        f"   Compiling afresh, fusec's first tokens take {waits['fusec, cold']:.1f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("files", nargs="*", default=[*decoders.WRITERS])
    add("--growing", action="store_true", help="call run(), where the cache could be shared")
    add("--prompt", type=int, default=200, help="the tokens in the first timed prompt")
    add("--tokens", type=int, default=24, help="the tokens that follow each prompt")
    add("--capacity", type=int, default=1024, help="the tokens that a shared cache holds")
    add("--rounds", type=int, default=3, help="each has a prompt of a new length")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--compiled", help="a folder that keeps fusec's cache between runs")
    add_while_timing(parser)
    options = parser.parse_args()
    inference.use_cores(options.threads)
    text = decoders.prose(max(SCORED_TOKENS, options.prompt + options.rounds))
    for name in options.files:
        with ExitStack() as stack:
            measure(name, text, options, stack)


if __name__ == "__main__":
    main()
