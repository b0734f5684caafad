"""Runs workloads for one contender. Each contender has a process to itself."""

import ctypes
import gc
import importlib
import math
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
from processes import resident_bytes
from workload import WORKLOADS, Random

from fusec.stopwatch import seconds_per_call

SUITES = "founding", "networks", "science", "held_out", "optimizers", "training"
for module in (*SUITES, "sweep", "sweep_layers"):
    importlib.import_module(module)

OURS = ("fusec", "jit")
PEERS = ("eager", "inductor", "jax", "numexpr", "loop", "numpy", "ort")
SAMPLED = 4099


def applies(contender, workload):
    if contender == "jit":
        return "fusec" in workload.spellings
    if contender == "backend":
        return "eager" in workload.peers
    return contender in ("fusec", *workload.peers, *workload.spellings)


def _tensors(arrays, target):
    import torch

    def tensor(x):
        if x.dtype.name == "bfloat16":
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x)

    return [tensor(x).to(target) for x in arrays]


def _function(workload, xp, arrays, *spellings):
    for spelling in spellings:
        if spelling in workload.spellings:
            return workload.spellings[spelling](*arrays)
    return workload.formula(xp)


def _fusec(workload, arrays, target, from_ir=True):
    import fusec

    if from_ir and "fusec" in workload.spellings:
        return partial(fusec.compile(workload.spellings["fusec"](*arrays), target), *arrays)
    return partial(fusec.jit(_function(workload, np, arrays, "nn")), *arrays)


def _onnx(workload, arrays, target):
    from fusec.onnx import InferenceSession

    session = InferenceSession(workload.spellings["onnx"](*arrays))
    return partial(session.run, None, {"x": arrays[0]})


def _onnxruntime(workload, arrays, target):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(workload.spellings["onnx"](*arrays), options)
    return partial(session.run, None, {"x": arrays[0]})


def _eager(workload, arrays, target):
    import torch

    return partial(_function(workload, torch, arrays, "eager", "torch"), *arrays)


def _compiled(backend, workload, arrays, target):
    import torch

    torch.compiler.reset()
    function = _function(workload, torch, arrays, "torch")
    return partial(torch.compile(function, backend=backend, dynamic=False), *arrays)


def _jax(workload, arrays, target):
    import jax

    is_wide = workload.suite == "sweep" or any(x.dtype == np.float64 for x in arrays)
    jax.config.update("jax_enable_x64", is_wide)
    compiled = jax.jit(
        _function(workload, jax.numpy, arrays, "jax"), donate_argnums=workload.updates
    )
    state = jax.block_until_ready([jax.numpy.array(x) for x in arrays])

    def call():
        results = compiled(*state)
        if isinstance(results, tuple):
            state[: len(workload.updates)] = results[: len(workload.updates)]
        call.latest = results[0] if isinstance(results, tuple) else results
        if target == "cpu":
            call.wait()
        return results

    call.wait = lambda: vars(call).pop("latest").block_until_ready()
    return call


def _loop(workload, arrays, target):
    """Returns a numba loop with fast-math, which is threaded where there is enough to do."""
    import numba

    is_large = arrays[0].size > 1000
    loop = _function(workload, np, arrays, "loop")
    return partial(numba.njit(loop, parallel=is_large, fastmath=True, error_model="numpy"), *arrays)


def _reference(workload, arrays, target):
    widened = [x.astype(np.float64) if "float" in x.dtype.name else x for x in arrays]
    return partial(workload.formula(np), *widened)


BUILDERS = {
    "fusec": _fusec,
    "jit": partial(_fusec, from_ir=False),
    "eager": _eager,
    "inductor": partial(_compiled, "inductor"),
    "backend": partial(_compiled, "fusec"),
    "jax": _jax,
    "numexpr": lambda workload, arrays, target: partial(
        _function(workload, np, arrays, "numexpr"), *arrays
    ),
    "loop": _loop,
    "numpy": lambda workload, arrays, target: partial(workload.formula(np), *arrays),
    "onnx": _onnx,
    "ort": _onnxruntime,
    "reference": _reference,
}


def _sample(result):
    """Returns evenly spread elements of each result, which are enough to tell a wrong program."""
    results = result if isinstance(result, tuple | list) else [result]
    arrays = (x if hasattr(x, "cpu") else np.asarray(x) for x in results)
    return [_spread_elements(x) for x in arrays]


def _spread_elements(x):
    picks = np.linspace(0, math.prod(x.shape) - 1, SAMPLED, dtype=int)
    picked = x.reshape(-1)[picks].cpu().double() if hasattr(x, "cpu") else x.flat[picks]
    return np.asarray(picked, np.float64)


class Contender:
    def __init__(self, name, target):
        self.name = name
        self.target = target
        self.call = None

    def _builder(self, workload):
        if self.name == "fusec":
            return {"torch": "backend", "onnx": "onnx"}.get(workload.through, "fusec")
        return workload.peers[0] if self.name == "reference" and not workload.formula else self.name

    def prepare(self, workload_name, size):
        """Makes the first call, and returns its time, its peak memory and its results."""
        self.release()
        workload = WORKLOADS[workload_name]
        self.arrays = workload.inputs(Random(), *workload.sizes[size])
        on_gpu = self.name in OURS and self.target == "cuda"
        if (builder := self._builder(workload)) in ("eager", "inductor", "backend") or on_gpu:
            self.arrays = _tensors(self.arrays, self.target)
        started = time.perf_counter()
        self.call = BUILDERS[builder](workload, self.arrays, self.target)
        if self.name == "jax":
            started = time.perf_counter()  # Copying the inputs is no part of compiling.
        if self.target == "cuda":
            result = self.call()
            return time.perf_counter() - started, None, _sample(result)
        Path("/proc/self/clear_refs").write_text("5")
        baseline = resident_bytes()
        result = self.call()
        return time.perf_counter() - started, resident_bytes("VmHWM") - baseline, _sample(result)

    def release(self):
        self.call = self.arrays = None
        if self.name in OURS:
            from fusec.recycling import release_idle_memory

            release_idle_memory()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    def time(self, budget):
        if self.target == "cpu":
            return seconds_per_call(self.call, budget)
        from fusec.runtime.cuda.devices import device_seconds

        def clock(work):
            """Times the work on the device, up to the last result on JAX's own stream."""
            return device_seconds(lambda: (work(), getattr(self.call, "wait", tuple)()))

        return seconds_per_call(self.call, budget, clock)

    def floor(self):
        """Returns the floor, from the bytes in and out and the arithmetic that fusec counts."""
        from fusec.floor import floor_seconds

        result = self.call()
        written = sum(x.nbytes for x in (result if isinstance(result, tuple | list) else [result]))
        read, kernels = sum(x.nbytes for x in self.arrays), []
        if hasattr(session := getattr(self.call.func, "__self__", None), "explain"):
            kernels = session.explain(self.call.args[1]).kernels
        elif hasattr(self.call.func, "explain"):  # Through torch.compile only bytes are counted.
            kernels = self.call.func.explain(*self.arrays).kernels
            read = min(read, sum(kernel.bytes_read for kernel in kernels))
        operations = sum(kernel.instructions for kernel in kernels)
        multiply_adds = sum(kernel.multiply_adds for kernel in kernels)
        return floor_seconds(read, written, operations, self.target, multiply_adds)
