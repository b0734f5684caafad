"""Times fusec's own share of a call on the CUDA target. It needs torch, but no GPU.

The device does nothing, and the tensors are on the CPU but say otherwise. A real driver adds its
own time: `run.py --target cuda` times whole calls.
"""

import ctypes
from functools import partial

import numpy as np
import torch
from founding import EXAMPLES
from optimizers import MODELS

import fusec
import fusec.nn
from fusec._private import torch as private
from fusec.runtime.cpu import tensors
from fusec.runtime.cuda import arrays, devices
from fusec.runtime.cuda.device import Device
from fusec.stopwatch import format_seconds, seconds_per_call


def install_idle_device():
    idle = type("Idle", (Device,), dict.fromkeys(Device.__abstractmethods__, lambda *_: 0))()
    # This C function returns 0, which is success, for the kernel handle 0.
    idle.launcher = ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value
    devices.device = lambda ordinal: idle
    # Each `int` is a C function that gives device 0, or its stream.
    private.cuda_functions = lambda: (int, int, torch._C._dynamo.guards._empty_strided_cpu)
    torch.Tensor.is_cuda, torch.Tensor.get_device = True, lambda _: 0
    arrays._Torch.device_type = tensors.CPU


def step(weights, gradients, rate):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight -= rate * gradient


def adamw(weights, gradients, ms, vs):
    fusec.nn.adamw_step(weights, gradients, ms, vs, 10, 1e-3)


def main():
    install_idle_device()
    x, scale = torch.ones(256), EXAMPLES / "fill_mul_scale.mlir"
    pairs = [[torch.ones(100 + n) for n in range(100)] for _ in range(2)]
    state = [[torch.empty(shape) for shape in MODELS["resnet50"]] for _ in range(4)]
    calls = {
        "compiled, one launch": (fusec.compile(scale, "cuda"), x),
        "jitted, one launch": (fusec.jit(lambda x, scale: x * scale), x, 0.5),
        "jitted, two results": (fusec.jit(lambda x, scale: (x * scale, x + scale)), x, 0.5),
        "jitted, two launches and a temporary": (fusec.jit(np.sum), torch.ones(1 << 20)),
        "jitted, a constant": (fusec.jit(lambda x: x + np.arange(256, dtype="f") % 7), x),
        "jitted, a table of 100 pairs": (fusec.jit(step), *pairs, 0.5),
        "jitted, AdamW on 644 tensors": (fusec.jit(adamw), *state),
        "of which torch allocates a result": (private.cuda_functions()[2], (256,), (1,), x.dtype),
    }
    for name, call in calls.items():
        print(f"{name:40}{format_seconds(seconds_per_call(partial(*call), 1)):>10}")


if __name__ == "__main__":
    main()
