"""The calls to the CUDA driver, and what a user is told when something is missing."""

import ctypes
import ctypes.util
import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cublas_on_cpu import NOT_SUPPORTED
from cuda_on_cpu import CompiledOnCpu, address_of, install_device
from support import EXAMPLES, assert_close, assert_same, record, run_python

import fusec
from fusec import profiling
from fusec.floor import BENCHES
from fusec.runtime.cuda import cublas, devices, driver
from fusec.runtime.cuda.host import to_device
from fusec.runtime.cuda.simulator import LAUNCHER, SimulatedArray
from fusec.targets.cuda import toolkit

SCALE = EXAMPLES / "fill_mul_scale.mlir"
without_a_driver = pytest.mark.skipif(
    ctypes.util.find_library("cuda") is not None, reason="this machine has a driver"
)
CAPTURED = 77
UNSAFE_IN_CAPTURE = {
    *("cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemFree", "cuMemFreeAsync", "cuMemPoolCreate"),
    *("cuCtxSynchronize", "cuStreamSynchronize", "cuMemcpyDtoHAsync", "cuModuleLoadData"),
    "cuMemcpyHtoDAsync",
}


class MockDriver:
    """Has NVIDIA's bindings check each call's arguments, then does its work on the CPU."""

    def __init__(self, sources):
        self.real, self.cpu, self.sources = (
            toolkit.load("cuda.bindings.driver"),
            CompiledOnCpu(),
            sources,
        )
        self.contexts, self.calls = [], []
        self.status, self.is_capturing = 0, False
        """Whether the stream CAPTURED is being captured."""
        self.mode = self.real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        word = ctypes.c_int64
        self.exported = {
            b"cuLaunchKernel": LAUNCHER(self._launch),
            b"cuMemsetD8Async": ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 4)(self._clear),
            b"cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(word))(self._current),
        }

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
            if self.is_capturing and name in UNSAFE_IN_CAPTURE:
                assert self.mode.name.endswith("RELAXED") and name != "cuCtxSynchronize"
                assert CAPTURED not in arguments[-1:]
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
        return self.real.CUmodule(
            self.cpu.load(*self.sources[image]) if image in self.sources else 8
        )

    def _cuModuleGetFunction(self, module, name):
        return self.real.CUfunction(int(module))

    def _cuGetProcAddress(self, name, version, flags):
        return address_of(self.exported[name])

    def _current(self, context):
        context[0] = int(self._cuCtxGetCurrent())
        return 0

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        former, self.mode = self.mode, mode
        return former

    def _cuStreamCreate(self, flags):
        return self.real.CUstream(512)

    def _cuMemAlloc(self, nbytes):
        return self._cuMemAllocFromPoolAsync(nbytes, None, 0)

    def _cuMemFree(self, address):
        self.cpu.free(address, 0)

    def _launch(self, function, blocks, y, z, threads, j, k, shared, stream, words, extra):
        if not self.contexts or (y, z, j, k, shared, extra) != (1, 1, 1, 1, 0, 0):
            return self.real.CUresult.CUDA_ERROR_INVALID_VALUE
        return self.status or self.cpu._launch_from_plan(
            function, blocks, y, z, threads, j, k, shared, stream, words, extra
        )

    def _cuStreamIsCapturing(self, stream):
        return self.real.CUstreamCaptureStatus(self.is_capturing and stream == CAPTURED)

    def _cuMemPoolCreate(self, properties):
        return self.real.CUmemoryPool(128)

    def _cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        return self.real.CUdeviceptr(self.cpu.allocate(nbytes, stream))

    def _cuMemFreeAsync(self, address, stream):
        self.cpu.free(address, stream)

    def _clear(self, address, value, nbytes, stream):
        self.calls.append("cuMemsetD8Async")
        ctypes.memset(address, value, nbytes)
        return self.status

    def _cuMemcpyHtoDAsync(self, *arguments):
        self.cpu.upload(*arguments)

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
    assert mock.contexts == [] and mock.mode.name.endswith("GLOBAL")
    assert {"cuMemsetD8Async", "cuMemFreeAsync", "cuStreamWaitEvent"} <= set(mock.calls)


@without_a_driver
def test_a_launch_that_fails_is_an_error(mock):
    mock.status = mock.real.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(fusec.FusecError, match="reported CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        fusec.jit(np.negative, target="cuda")(np.ones(3))
    assert mock.contexts == []


@pytest.fixture
def captured(mock):
    """Starts a capture, and returns a function that puts an array on the captured stream."""
    devices.device(0).array, mock.is_capturing = SimulatedArray, True

    def make(x, stream=CAPTURED):
        array = to_device(x)
        return SimulatedArray(array.__cuda_array_interface__ | {"stream": stream}, array)

    return make


@without_a_driver
def test_what_a_graph_has_captured_outlives_the_call_and_the_function(mock, captured, normal):
    shift = fusec.jit(lambda arrays: [x + np.float32([1, 2, 4]) for x in arrays])
    first, second = ([captured(normal(n, 3)) for n in (30, 50, 70)] for _ in range(2))
    gc.collect()
    mock.calls = []
    shift(first)
    shift(second)
    # The constant and each table are copied at once, so no replay reads the host's memory.
    assert mock.calls.count("cuMemcpyHtoDAsync") == 3
    mock.is_capturing, mock.calls = False, []
    del shift
    gc.collect()
    assert not {"cuMemFree", "cuMemFreeAsync"} & set(mock.calls)


@without_a_driver
def test_memory_is_freed_only_after_a_capture(mock, captured, normal, monkeypatch):
    x, shift = captured(normal(3)), fusec.jit(lambda x: x + np.float32([1, 2, 4]))
    mock.is_capturing = False
    result, spare = shift(x), shift(x)
    gc.collect()
    mock.is_capturing, mock.calls = True, []
    del result
    cuda = SimpleNamespace(is_initialized=lambda: True)
    cuda.is_current_stream_capturing = lambda: mock.is_capturing
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    del shift
    gc.collect()
    assert not {"cuMemFree", "cuMemFreeAsync"} & set(mock.calls)
    mock.is_capturing = False
    del spare
    assert (mock.calls.count("cuMemFreeAsync"), mock.calls.count("cuMemFree")) == (2, 1)


@without_a_driver
def test_a_captured_check_is_left_to_the_device(mock, captured, normal):
    table, rows = captured(normal(5, 3)), captured(np.array([4, 0]))
    fusec.jit(lambda table, rows: table[rows] @ table.T)(table, rows)
    assert mock.calls.count("cuLaunchKernel") == 1 and len(mock.cpu.library.calls) == 1


@without_a_driver
def test_a_profile_has_the_device_s_time_of_each_launch_that_is_not_captured(
    mock, request, normal, monkeypatch
):
    for name in "floor_seconds", "fetch_seconds":
        monkeypatch.setattr(profiling, name, lambda *_: 0)
    negate = fusec.jit(np.negative, target="cuda")
    with fusec.profile() as recorded:
        negate(normal(3))
        negate(request.getfixturevalue("captured")(normal(3)))
    assert [(row.calls, row.seconds) for row in recorded.kernels] == [(1, pytest.approx(0.002))]


@without_a_driver
def test_a_capture_waits_for_no_other_stream(mock, captured, normal):
    ours, other, add = captured(normal(3)), captured(normal(3), stream=5), fusec.jit(np.add)
    add(ours, other)
    with pytest.raises(fusec.FusecError, match=r"cannot capture .* another stream"):
        add(other, ours)
    assert "cuStreamWaitEvent" not in mock.calls and mock.contexts == []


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
