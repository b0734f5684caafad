"""Times whole PyTorch models in fusec, eager and Inductor, in float32.

    python benchmarks/torch_models.py [--only PATTERN] [--peers NAME ...]

It needs Linux, a C++ compiler for Inductor, and the `bench` extra. docs/torch.md has the method.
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
from pathlib import Path

import numpy as np
from processes import Process, resident_bytes

from fusec.stopwatch import format_seconds

PEERS = ["eager", "inductor"]
TOLERANCE = 1e-3
"""The error that is allowed, as a share of the largest logit."""
_ENCODER = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6}
_TEXT, _IMAGES = (8, 128), (8, 3, 224, 224)
MODELS = {
    "resnet-18": (
        "ResNetForImageClassification",
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        _IMAGES,
    ),
    "resnet-50": ("ResNetForImageClassification", {}, (4, 3, 224, 224)),
    "mobilenet-v2": ("MobileNetV2ForImageClassification", {}, _IMAGES),
    "bert": ("BertForSequenceClassification", _ENCODER | {"intermediate_size": 1536}, _TEXT),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 384, "n_layer": 6, "n_head": 6, "vocab_size": 8192, "use_cache": False},
        _TEXT,
    ),
    "vit": ("ViTForImageClassification", _ENCODER | {"intermediate_size": 1536}, (4, 3, 224, 224)),
    "llama": (
        "LlamaForCausalLM",
        _ENCODER | {"intermediate_size": 1024, "vocab_size": 8192, "use_cache": False},
        _TEXT,
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"depths": [2, 2, 4, 2], "hidden_sizes": [48, 96, 192, 384]},
        _IMAGES,
    ),
    # The back end was not tuned on these.
    "deberta": (
        "DebertaV2ForSequenceClassification",
        _ENCODER
        | {"num_hidden_layers": 3, "intermediate_size": 1536, "pooler_hidden_size": 384}
        | {"vocab_size": 8192, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        _TEXT,
    ),
    "poolformer": ("PoolFormerForImageClassification", {"depths": [1, 1, 2, 1]}, _IMAGES),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 1.0, "depth_coefficient": 0.3, "hidden_dim": 1280},
        _IMAGES,
    ),
}


class Contender:
    def __init__(self, name, model, trains, threads):
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.manual_seed(0)
        class_name, settings, shape = MODELS[model]
        kind = getattr(transformers, class_name)
        self.name, self.trains = name, trains
        self.model = kind(kind.config_class(**settings)).train(trains)
        x = torch.randint(8192, shape) if len(shape) == 2 else torch.randn(shape)
        labels = x if "LM" in class_name else torch.randint(2, shape[:1])
        self.feeds = {self.model.main_input_name: x} | ({"labels": labels} if trains else {})
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, 0.9, fused=True)
        self.run = self.model if name == "eager" else torch.compile(self.model, backend=name)
        self.no_grad = torch.no_grad

    def step(self):
        if not self.trains:
            with self.no_grad():
                return self.run(**self.feeds).logits
        self.optimizer.zero_grad()
        result = self.run(**self.feeds)
        result.loss.backward()
        self.optimizer.step()
        return result.logits.detach()

    def first_step(self):
        """Returns the first step's time, and some logits unless dropout has made them random."""
        started = time.perf_counter()
        logits = self.step()
        seconds = time.perf_counter() - started
        rates = [getattr(each, "p", 0) for each in self.model.modules()]
        return seconds, None if self.trains and any(rates) else logits.numpy().ravel()[:9999].copy()

    def peak_memory(self):
        """Returns the memory that two steps add, from a start with no gradients or idle memory."""
        from fusec.runtime.cpu.recycling import release_idle_memory

        self.optimizer.zero_grad()
        gc.collect()
        release_idle_memory()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        baseline = resident_bytes()
        self.step()
        self.step()
        return resident_bytes("VmHWM") - baseline

    def time(self, budget):
        self.step()
        times = []
        while sum(times) < budget:
            started = time.perf_counter()
            self.step()
            times.append(time.perf_counter() - started)
        return statistics.median(times)


def measure(model, trains, options, caches):
    """Prints a row for each contender, and returns the speed-up."""
    folders = {"FUSEC_CACHE_DIR": "fusec", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    environment = {key: str(Path(caches, folder)) for key, folder in folders.items()}
    processes, firsts = {}, []
    try:
        for name in ("aot_eager", "fusec", *options.peers):
            processes[name] = Process(
                partial(Contender, name, model, trains, options.threads), environment
            )
            firsts.append(processes[name].ask("first_step"))
        # That back end compiles nothing, so its first step is what any back end's starts from.
        processes.pop("aot_eager").process.kill()
        tracing, _ = firsts.pop(0)
        for _, logits in firsts[1:]:
            if logits is not None:
                limit = TOLERANCE * np.abs(logits).max()
                np.testing.assert_allclose(firsts[0][1], logits, 0, limit)
        peaks = [each.ask("peak_memory") for each in processes.values()]
        rounds = [
            [each.ask("time", options.budget) for each in processes.values()]
            for _ in range(options.rounds)
        ]
    finally:
        for each in processes.values():
            each.process.kill()
    times = [*map(statistics.median, zip(*rounds, strict=True))]
    speedup = min(times[1:], default=np.nan) / times[0]
    print(f"{model} {'training' if trains else 'inference'}: {speedup:.2f}x", end="")
    print(f", after {tracing:.1f} s of tracing and running in each compiled first step")
    for name, seconds, (first, _), peak in zip(processes, times, firsts, peaks, strict=True):
        cells = f"{name:9}{format_seconds(seconds):>8}", f"first step {first:5.1f} s"
        print("", *cells, f"peak {peak / 1e6:5.0f} MB", sep="   ", flush=True)
    return speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for 'bert training'")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0.5, help="seconds of timing in a round")
    parser.add_argument("--caches", help="a folder that keeps both compilers' caches between runs")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    speedups = []
    for model in MODELS:
        for trains in (True, False):
            if re.search(options.only, f"{model} {'training' if trains else 'inference'}"):
                with tempfile.TemporaryDirectory() as empty:
                    speedups.append(measure(model, trains, options, options.caches or empty))
    if options.peers and speedups:
        mean, worst = statistics.geometric_mean(speedups), min(speedups)
        print(f"\n{mean:.2f}x the faster peer (geometric mean), worst {worst:.2f}x")


if __name__ == "__main__":
    main()
