"""Times imports and first calls in new processes, beside torch's, JAX's and onnxruntime's.

    python benchmarks/startup.py [--only PATTERN] [--rounds N]

It needs a C++ compiler for Inductor, and the `bench` extra.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "fill_mul_scale.mlir"
CACHES = "FUSEC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"
FUNCTION = "lambda x: (xp.tanh(x) * 2 + 1).sum(1)"
CASES = {
    "fusec.jit": ("import numpy as xp; from fusec import jit", "jit({})(xp.ones((64, 64), 'f4'))"),
    "torch.compile": ("import torch as xp, torch._dynamo", "xp.compile({})(xp.ones(64, 64))"),
    "jax.jit": (
        "import jax, jax.numpy as xp",
        "jax.jit({})(xp.ones((64, 64))).block_until_ready()",
    ),
    "fusec.onnx": ("from fusec.onnx import Backend, InferenceSession", ""),
    "onnxruntime": ("import onnxruntime", ""),
    "fusec-opt": (
        "from fusec.cli.opt import FusecOpt",
        f"FusecOpt(args=[{str(EXAMPLE)!r}, '-p', 'fuse']).run()",
    ),
}
"""For each contender, its imports and its first call."""
SCRIPT = """
from time import perf_counter
start = perf_counter()
{}
imported = perf_counter()
{}
print(imported - start, perf_counter() - imported)
"""


def run(imports, call, caches):
    settings = {name: str(Path(caches, name)) for name in CACHES}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", SCRIPT.format(imports, call.replace("{}", FUNCTION))]
    printed = subprocess.check_output(command, env=os.environ | settings, text=True)
    return map(float, printed.split()[-2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'seconds':14}{'import':>8}{'first call':>12}{'with a warm cache':>19}")
    for name in filter(re.compile(options.only).search, CASES):
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as caches:
                (_, cold), (imports, warm) = run(*CASES[name], caches), run(*CASES[name], caches)
            rounds.append((imports, cold, warm))
        imports, cold, warm = map(statistics.median, zip(*rounds, strict=True))
        calls = f"{cold:12.2f}{warm:19.2f}" if CASES[name][1] else ""
        print(f"{name:14}{imports:8.2f}{calls}", flush=True)


if __name__ == "__main__":
    main()
