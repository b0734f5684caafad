"""The calls to the CUDA driver, and what a user is told when something is missing."""

import ctypes
import ctypes.util
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from cublas_on_cpu import NOT_SUPPORTED
from cuda_on_cpu import CompiledOnCpu, address_of, install_device
from support import EXAMPLES, assert_close, assert_same, record, run_python

import fusec
from fusec.floor import BENCHES
from fusec.runtime.cuda import cublas, devices, driver
from fusec.runtime.cuda.host import to_device
from fusec.runtime.cuda.simulator import LAUNCHER, SimulatedArray
from fusec.targets.cuda import toolkit

SCALE = EXAMPLES / "fill_mul_scale.mlir"
without_a_driver = pytest.mark.skipif(
    ctypes.util.find_library("cuda") is not None, reason="this machine has a driver"
)


class MockDriver:
    """Has NVIDIA's bindings check each call's arguments, then does its work on the CPU."""

    def __init__(self, sources):
        self.real, self.cpu, self.sources = (
            toolkit.load("cuda.bindings.driver"),
            CompiledOnCpu(),
            sources,
        )
        self.contexts, self.calls = [], []
        self.launcher, self.status, self.captured = LAUNCHER(self._launch), 0, None

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if not name.startswith("cu") or isinstance(real, type):
            return real

        def call(*arguments):
            # The arguments are converted before the missing driver is noticed.
            with pytest.raises(RuntimeError, match=r"driver|libcuda|not found"):
                real(*arguments)
            self.calls.append(name)
            assert self.contexts or name.startswith(("cuDevice", "cuCtx", "cuGet")), "no context"
            work = getattr(type(self), f"_{name}", lambda *_: None)
            return self.real.CUresult.CUDA_SUCCESS, work(self, *arguments)

        return call

    def _cuDeviceGet(self, ordinal):
        return self.real.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        return 9 if attribute.name.endswith("MAJOR") else 0

    def _cuDevicePrimaryCtxRetain(self, device):
        return self.real.CUcontext(64)

    def _cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else self.real.CUcontext(0)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuModuleLoadData(self, image):
        return self.real.CUmodule(self.cpu.load(*self.sources[image]))

    def _cuModuleGetFunction(self, module, name):
        return self.real.CUfunction(int(module))

    def _cuGetProcAddress(self, name, version, flags):
        assert name == b"cuLaunchKernel"
        return address_of(self.launcher)

    def _launch(self, function, blocks, y, z, threads, j, k, shared, stream, words, extra):
        if not self.contexts or (y, z, j, k, shared, extra) != (1, 1, 1, 1, 0, 0):
            return self.real.CUresult.CUDA_ERROR_INVALID_VALUE
        return self.status or self.cpu._launch_from_plan(
            function, blocks, y, z, threads, j, k, shared, stream, words, extra
        )

    def _cuStreamIsCapturing(self, stream):
        return self.real.CUstreamCaptureStatus(int(self.captured is not None))

    def _cuMemPoolCreate(self, properties):
        return self.real.CUmemoryPool(128)

    def _cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        return self.real.CUdeviceptr(self.cpu.allocate(nbytes, stream))

    def _cuMemFreeAsync(self, address, stream):
        self.cpu.free(address, stream)

    def _cuMemsetD8Async(self, address, value, nbytes, stream):
        ctypes.memset(address, value, nbytes)

    def _cuMemcpyHtoDAsync(self, *arguments):
        self.cpu.upload(*arguments)
        if self.captured is not None:
            self.captured.append((arguments, ctypes.string_at(*arguments[1:3])))

    def _cuMemcpyDtoHAsync(self, *arguments):
        self.cpu.download(*arguments)

    def _cuEventCreate(self, flags):
        return self.real.CUevent(256)

    def _cuEventElapsedTime(self, start, end):
        return 2.0


@pytest.fixture
def mock(monkeypatch):
    sources, compile_ = {}, driver.machine_code

    def machine_code(source, threads, capability):
        image, entry = compile_(source, threads, capability)
        sources[image] = source, threads
        return image, entry

    mock = MockDriver(sources)
    monkeypatch.setattr(driver, "machine_code", machine_code)
    monkeypatch.setattr(driver, "_api", lambda: mock)
    monkeypatch.setattr(cublas, "_library", lambda: mock.cpu.library)
    install_device(driver.Gpu(0), monkeypatch.setattr)
    return mock


@without_a_driver
def test_every_driver_call_is_well_formed(mock, normal):
    def lookup(table, rows):
        return table[rows] + np.float32([1, 2, 4])

    table, rows = normal(5, 3), np.array([4, 0])
    assert_same(fusec.jit(lookup, target="cuda")(table, rows), lookup(table, rows))
    assert_close(fusec.jit(np.matmul, target="cuda")(table, table.T), table @ table.T)
    assert len(mock.cpu.library.calls) == 1
    assert BENCHES["cuda"].clock(lambda: devices.device(0).order(1, 2)) == 0.002
    assert mock.contexts == []
    assert {"cuMemsetD8Async", "cuMemFreeAsync", "cuStreamWaitEvent"} <= set(mock.calls)


@without_a_driver
def test_a_launch_that_fails_is_an_error(mock):
    mock.status = mock.real.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(fusec.FusecError, match="reported CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        fusec.jit(np.negative, target="cuda")(np.ones(3))
    assert mock.contexts == []


@without_a_driver
def test_a_table_that_a_graph_has_captured_outlives_the_call(mock, normal):
    devices.device(0).array = SimulatedArray
    negate = fusec.jit(lambda arrays: [-x for x in arrays])
    first, second = ([to_device(normal(n)) for n in (3, 5, 7)] for _ in range(2))
    mock.captured = []
    negate(first)
    negate(second)
    gc.collect()
    assert len(mock.captured) == 2
    assert all(ctypes.string_at(*given[1:3]) == table for given, table in mock.captured)


def command(*words, **environment):
    words = [sys.executable, "-c", "from fusec.cli.main import main; main()", *map(str, words)]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)


@without_a_driver
def test_no_driver():
    done = command("run", SCALE, "--target", "cuda")
    assert done.returncode == 1
    assert done.stderr.strip().endswith(
        "the CUDA target needs an NVIDIA driver, and none was found"
    )
    assert "Traceback" not in done.stderr


def test_no_device(monkeypatch):
    api = toolkit.load("cuda.bindings.driver")
    monkeypatch.setattr(api, "cuInit", lambda flags: (api.CUresult.CUDA_ERROR_NO_DEVICE,))
    with pytest.raises(fusec.FusecError, match="needs a GPU"):
        driver._api.__wrapped__()


def test_an_old_driver(monkeypatch):
    api = toolkit.load("cuda.bindings.driver")
    monkeypatch.setattr(api, "cuInit", lambda flags: (api.CUresult.CUDA_SUCCESS,))
    monkeypatch.setattr(api, "cuDriverGetVersion", lambda: (api.CUresult.CUDA_SUCCESS, 12040))
    with pytest.raises(fusec.FusecError, match="needs a driver for CUDA 13, not 12"):
        driver._api.__wrapped__()


def test_no_package():
    script = """
        import sys
        sys.modules["numba_cuda"] = None
        try:
            fusec.jit(np.negative, target="cuda")(np.ones(3))
        except fusec.FusecError as error:
            print(error)
    """
    assert "run: pip install 'numba-cuda[cu13]" in run_python(script)


def test_the_cpu_target_never_imports_cuda():
    script = """
        import sys
        fusec.jit(np.negative)(np.ones(3))
        print([name for name in sys.modules if name.startswith(("cuda.", "numba.cuda"))])
    """
    assert run_python(script).strip() == "[]"


def test_the_command_runs_in_numba_s_simulator():
    done = command(
        "run", SCALE, "--target", "cuda", "--check", "--size=N=2051", NUMBA_ENABLE_CUDASIM="1"
    )
    assert "check passed" in done.stdout, done.stderr


def test_cublas_runs_on_the_caller_s_stream_and_never_waits(normal, monkeypatch):
    install_device(device := CompiledOnCpu(), monkeypatch.setattr)
    x, product = to_device(normal(3, 5, 5)), fusec.jit(lambda x: x @ x[0])
    waits = [record(monkeypatch, device, name) for name in ("download", "synchronize")]
    results = []
    for stream in (70, 80, 70):
        interface = x.__cuda_array_interface__ | {"stream": stream}
        results.append(product(SimulatedArray(interface, x)))
    assert waits == [[], []]
    assert len(device.library.handles) == 2
    assert device.library.calls == [
        {"stream": stream, "math": 16, "shape": (1, 5, 15, 5)} for stream in (70, 80, 70)
    ]
    monkeypatch.setattr(cublas, "MOST_HANDLES", 2)
    product(SimulatedArray(x.__cuda_array_interface__ | {"stream": 90}, x))
    assert [handle["stream"] for handle in device.library.handles.values()] == [90, 80]
    device.library.status = NOT_SUPPORTED
    with pytest.raises(fusec.FusecError, match="cuBLAS reported CUBLAS_STATUS_NOT_SUPPORTED"):
        product(x)
