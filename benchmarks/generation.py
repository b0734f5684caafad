"""Times a language model's prompt and each of its tokens, through transformers' `generate`.

    python benchmarks/generation.py [--contenders NAME ...] [--caches KIND ...] [--dtypes TYPE ...]

It needs Linux, a C++ compiler for Inductor, and the `bench` extra. See docs/generation.md.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from processes import Process, add_while_timing, resident_bytes, timing

from fusec.stopwatch import format_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {
    "fusec": {"backend": "fusec"},
    "freeze": {"backend": "fusec", "options": {"freeze": True}},
}
PEERS = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "frozen": {"backend": "inductor", "options": {"freezing": True}},
}
SETTINGS = {**OURS, **PEERS, "tracing": {"backend": "aot_eager"}}
"""The arguments of `torch.compile`. `tracing` does only what every back end must."""
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
"""The error that is allowed in the logits, as a share of their root mean square."""
TEXT = "The river rises in the hills, and flows past farms and old mills on its way to the sea. "
WARMING_TOKENS = 4
"""The tokens after which Dynamo has seen a cache grow."""
WAITS = {
    "first_token": "first token",
    "first_token_warm": "from the cache",
    "next_tokens": "the next three",
    "second_prompt": "second prompt",
}


class Clock(transformers.LogitsProcessor):
    """Notes the time at which each token's logits are ready."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def __call__(self, ids, scores):
        self.times.append(time.perf_counter())
        return scores


class Contender:
    def __init__(self, name, cache, dtype, options):
        torch.set_num_threads(options.threads)
        layers = {"num_hidden_layers": options.layers} if options.layers else {}
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.name, self.model = name, load(options.model, dtype=dtype, **layers)
        self.text = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT).input_ids
        self.model.generation_config.eos_token_id = None
        self.settings = {"do_sample": False}
        if cache == "static":
            self.settings |= {"cache_implementation": cache, "max_cache_len": options.capacity}
        started = time.perf_counter()
        if SETTINGS[name]:
            dynamic = options.dynamic or None
            self.model.forward = torch.compile(
                self.model.forward, dynamic=dynamic, **SETTINGS[name]
            )
        self.importing = time.perf_counter() - started
        """The time that `torch.compile` took to import the back end, until it has been counted."""

    def _generate(self, length, count, **settings):
        """Returns the time that the prompt and each later token took, and the result."""
        ids = torch.from_numpy(np.resize(self.text, (1, length)))
        settings |= {"max_new_tokens": count, **self.settings}
        settings |= {"attention_mask": torch.ones_like(ids), "logits_processor": [clock := Clock()]}
        result = self.model.generate(ids, **settings)
        return np.diff(clock.times), result

    def warm(self, length):
        """Returns the waits for the first token and for the next few, and their logits."""
        outputs = {"return_dict_in_generate": True, "output_logits": True}
        times, result = self._generate(length, WARMING_TOKENS, **outputs)
        first, self.importing = times[0] + self.importing, 0
        return first, times[1:].sum(), torch.cat(result.logits).numpy()

    def time(self, length, count):
        """Returns the times of the prompt and of the median token. Nothing may be compiled."""
        with torch.compiler.set_stance("fail_on_recompile"):
            times, _ = self._generate(length, count)
        return times[0], np.median(times[1:])

    def peak_memory(self, length):
        Path("/proc/self/clear_refs").write_text("5")
        self._generate(length, WARMING_TOKENS)
        return resident_bytes("VmHWM")

    def floors(self, length, count):
        """Returns the floors of the prompt and of the median token."""
        from fusec.floor import floor_seconds
        from fusec.targets.cpu.description import default_cpu

        config, head = self.model.config, self.model.get_output_embeddings().weight
        tables = {head, self.model.get_input_embeddings().weight}
        body = sum(x.numel() for x in self.model.parameters() if x not in tables)
        width, heads = config.hidden_size * config.num_hidden_layers, config.num_attention_heads
        cached = 2 * width * getattr(config, "num_key_value_heads", heads) // heads
        terms = length * (body + length * width) + head.numel()
        if head.dtype is torch.bfloat16 and default_cpu().has("dot-bf16"):
            terms //= 2
        weights = (body + head.numel()) * head.itemsize
        return (
            floor_seconds(weights, 0, terms, "cpu", terms),
            floor_seconds(weights + (length + count // 2) * cached * head.itemsize, 0, 0, "cpu"),
        )


def check(name, logits, expected, tolerance):
    """Raises an error unless the logits agree with eager's, up to a tie between two tokens."""
    for ours, theirs in zip(logits, expected, strict=True):
        if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= tolerance:
            raise RuntimeError(f"{name}'s logits are wrong by {error:.2g} of their size")
        if ours.argmax() != theirs.argmax():
            return


def measure(cache, dtype, options, stack):
    """Returns each contender's figures for one cache and type, and the floors."""
    folder = options.compiled or stack.enter_context(tempfile.TemporaryDirectory())

    def start(name):
        environment = {
            "FUSEC_CACHE_DIR": str(Path(folder, name)),
            "FUSEC_NUM_THREADS": str(options.threads),
            "TORCHINDUCTOR_CACHE_DIR": str(Path(folder, name)),
        }
        process = Process(partial(Contender, name, cache, dtype, options), environment, "fork")
        stack.callback(process.process.kill)
        return process

    processes, figures, logits = {}, {}, {}
    for name in dict.fromkeys([*options.contenders, "eager", *["tracing"] * options.waits]):
        process = start(name)
        first, following, logits[name] = process.ask("warm", options.prompt - 2)
        second, _, _ = process.ask("warm", options.prompt - 1)
        figures[name] = {"first_token": first, "next_tokens": following, "second_prompt": second}
        if name in options.contenders:
            processes[name] = process
        else:
            process.process.kill()
        if options.waits and name in OURS:
            waits = (again := start(name)).ask("warm", options.prompt - 2)
            figures[name]["first_token_warm"] = waits[0]
            again.process.kill()
    for name in processes:
        check(name, logits[name], logits["eager"], TOLERANCES[dtype])

    lengths = range(options.prompt, options.prompt + options.rounds)
    middle = statistics.median_low(lengths)
    for name, process in processes.items():
        figures[name]["peak_bytes"] = process.ask("peak_memory", options.prompt - 1)
    with timing(options.while_timing, processes.values()):
        rounds = [[x.ask("time", n, options.tokens) for x in processes.values()] for n in lengths]
        floors = processes[options.contenders[0]].ask("floors", middle, options.tokens)
    for name, (prompt, token) in zip(processes, np.median(rounds, 0), strict=True):
        figures[name] |= {"prompt": prompt, "token": token}
    return {"contenders": figures, "floor": dict(zip(("prompt", "token"), floors, strict=True))}


def show(case):
    timed = {name: each for name, each in case["contenders"].items() if "token" in each}
    for name, each in (*timed.items(), ("floor", case["floor"])):
        cells = [f"{name:9}"]
        for step in case["floor"]:
            peers = [timed[peer][step] for peer in timed if peer in PEERS]
            ratio = f"{min(peers) / each[step]:.2f}x" if peers and name in OURS else ""
            cells.append(f"{step} {format_seconds(each[step]):>8} {ratio:6}")
        cells += [f"peak {each['peak_bytes'] / 1e6:.0f} MB"] if name in timed else []
        print("", *cells, sep="   ")
    tracing = case["contenders"].get("tracing")
    for name, each in ((name, each) for name, each in timed.items() if SETTINGS[name]):
        cells = []
        for key in (key for key in WAITS if key in each):
            cells.append(f"{WAITS[key]} {each[key]:.1f} s")
            if tracing:
                cells[-1] += f" ({each[key] - tracing[key.removesuffix('_warm')]:+.1f} on tracing)"
        print(f"   {name:9}  ", ", ".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--contenders", nargs="+", choices=[*OURS, *PEERS], default=["fusec", "eager", "inductor"])
    add("--caches", nargs="+", choices=["dynamic", "static"], default=["dynamic", "static"])
    add("--dtypes", nargs="+", choices=TOLERANCES, default=[*TOLERANCES])
    add("--model", default=MODEL, help="a causal language model on Hugging Face")
    add("--layers", type=int, help="keep only this many of its layers")
    add("--prompt", type=int, default=200, help="the tokens in the first timed prompt")
    add("--tokens", type=int, default=24, help="the tokens that follow each prompt")
    add("--capacity", type=int, default=1024, help="the tokens that a static cache holds")
    add("--dynamic", action="store_true", help="compile with dynamic=True")
    add("--waits", action="store_true", help="also time tracing alone, and a start from the cache")
    add("--rounds", type=int, default=3, help="each has a prompt of a new length")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--compiled", help="a folder that keeps the compilers' caches between runs")
    add("--json", type=Path, help="a file for every figure")
    add_while_timing(parser)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.device("meta"):  # This imports the model's modules once for all the contenders.
        config = transformers.AutoConfig.from_pretrained(options.model)
        transformers.AutoModelForCausalLM.from_config(config)
    cases = []
    for dtype, cache in itertools.product(options.dtypes, options.caches):
        print(f"{dtype}, {cache} cache:", flush=True)
        with ExitStack() as stack:
            cases.append({"dtype": dtype, "cache": cache, **measure(cache, dtype, options, stack)})
        show(cases[-1])
        if options.json:
            options.json.write_text(json.dumps(cases, indent=1))


if __name__ == "__main__":
    main()
