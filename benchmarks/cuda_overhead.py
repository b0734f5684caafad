"""Times fusec's own share of a call on the CUDA target. It needs torch and `cc`, but no GPU.

NVIDIA's bindings call a driver and a cuBLAS that do nothing, and the tensors are on the CPU but say
otherwise. A real driver adds its own time: `run.py --target cuda` times whole calls.
"""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from founding import EXAMPLES
from optimizers import MODELS

import fusec
import fusec.nn
from fusec._private import torch as private
from fusec.runtime.cpu import tensors
from fusec.runtime.cuda import arrays, cublas, driver
from fusec.stopwatch import format_seconds, seconds_per_call

IDLE_DRIVER = """
#include <string.h>
static int idle() { return 0; }
static int one(long *out) { *out = 1; return 0; }
static int zero(int *out) { *out = 0; return 0; }
static int version(int *out) { *out = 13000; return 0; }
static int not_capturing(void *stream, int *out) { return zero(out); }
int cuGetProcAddress_v2(const char *name, void **out, int wanted, long flags, int *status) {
  if (status) *status = 0;
  *out = strstr("cuCtxGetCurrent cuDevicePrimaryCtxRetain", name) ? (void *)one
    : strstr("cuDeviceGetAttribute cuCtxGetDevice", name) ? (void *)zero
    : !strcmp("cuDriverGetVersion", name) ? (void *)version
    : !strcmp("cuStreamIsCapturing", name) ? (void *)not_capturing
    : !strcmp("cuGetProcAddress", name) ? (void *)cuGetProcAddress_v2 : (void *)idle;
  return 0;
}
int cublasCreate_v2(long *out) { return one(out); }
""" + "".join(
    f"int cublas{name}() {{ return 0; }}"
    for name in ("SetMathMode", "SetStream_v2", "GetStatusName", "GemmStridedBatchedEx_64")
)


def install_idle_driver(folder):
    path = Path(folder) / "libcuda.so.1"
    options = ["-w", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o"]
    subprocess.run(["cc", *options, path], input=IDLE_DRIVER, text=True, check=True)
    library = cublas.declare(ctypes.CDLL(path))
    cublas._library, driver.Gpu.load = lambda: library, lambda *_: 0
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
    with tempfile.TemporaryDirectory() as folder:
        install_idle_driver(folder)
    x, square, scale = torch.ones(256), torch.ones(64, 64), EXAMPLES / "fill_mul_scale.mlir"
    pairs = [[torch.ones(100 + n) for n in range(100)] for _ in range(2)]
    state = [[torch.empty(shape) for shape in MODELS["resnet50"]] for _ in range(4)]
    calls = {
        "compiled, one launch": (fusec.compile(scale, "cuda"), x),
        "jitted, one launch": (fusec.jit(lambda x, scale: x * scale), x, 0.5),
        "jitted, two results": (fusec.jit(lambda x, scale: (x * scale, x + scale)), x, 0.5),
        "jitted, two launches and a temporary": (fusec.jit(np.sum), torch.ones(1 << 20)),
        "jitted, a constant": (fusec.jit(lambda x: x + np.arange(256, dtype="f") % 7), x),
        "jitted, a cuBLAS call": (fusec.jit(np.matmul), square, square),
        "jitted, a table of 100 pairs": (fusec.jit(step), *pairs, 0.5),
        "jitted, AdamW on 644 tensors": (fusec.jit(adamw), *state),
        "of which torch allocates a result": (private.cuda_functions()[2], (256,), (1,), x.dtype),
    }
    for name, call in calls.items():
        print(f"{name:40}{format_seconds(seconds_per_call(partial(*call), 1)):>10}")


if __name__ == "__main__":
    main()
