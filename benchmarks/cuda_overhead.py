"""Times fusec's own share of a call on the CUDA target. It needs torch, but no GPU.

The device does nothing, and the tensors are on the CPU but say otherwise. On a GPU the driver adds
its time for each launch: `run.py --target cuda` times whole calls.
"""

import ctypes
from functools import partial

import torch
from founding import EXAMPLES

import fusec
from fusec.runtime.cuda import devices
from fusec.runtime.cuda.device import Device
from fusec.stopwatch import format_seconds, seconds_per_call


class Tensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def get_device(self):
        return 0


def ones(*shape):
    return torch.ones(shape).as_subclass(Tensor)


def column_means(x):
    return x.mean(0)


def step(weights, gradients, rate):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight -= rate * gradient


def install_idle_device():
    idle = type("Idle", (Device,), dict.fromkeys(Device.__abstractmethods__, lambda *_: 0))()
    # This C function returns 0, which is success, for the kernel handle 0.
    idle.launcher = ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value
    devices.device = lambda ordinal: idle
    torch._C._cuda_getCurrentRawStream = lambda ordinal: 0


def main():
    install_idle_device()
    tensors = [[ones(100 + n) for n in range(100)] for _ in range(2)]
    calls = {
        "compiled, one launch": partial(
            fusec.compile(EXAMPLES / "fill_mul_scale.mlir", "cuda"), ones(256)
        ),
        "jitted, one launch": partial(fusec.jit(lambda x, scale: x * scale), ones(256), 0.5),
        "jitted, two launches and a scratch": partial(fusec.jit(column_means), ones(5000, 8)),
        "jitted, a table of 100 pairs": partial(fusec.jit(step), *tensors, 0.5),
        "of which torch allocates a result": partial(ones(1).new_empty_strided, (256,), (1,)),
    }
    for name, call in calls.items():
        print(f"{name:40}{format_seconds(seconds_per_call(call, 1)):>10}")


if __name__ == "__main__":
    main()
