"""A real GPU, through the CUDA driver. It uses the primary context, as torch, CuPy and numba do."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn

from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.dialects.lazy import cached_property
from fusec.runtime.cuda import assertion
from fusec.runtime.cuda.cublas import Cublas
from fusec.runtime.cuda.device import LEGACY_STREAM, Device, Matrices
from fusec.targets.cuda import toolkit
from fusec.targets.cuda.compiler import assemble, machine_code
from fusec.targets.python.source import Source

OLDEST_CUDA = 13
POOLED_BYTES = 1 << 30
"""The bytes that the idle pool keeps for later calls."""


def _error(status: Any) -> FusecError:
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        return FusecError("the GPU is out of memory")
    return FusecError(f"the CUDA driver reported {status.name}")


def _checked(outcome: tuple[Any, ...]) -> Any:
    """Returns the first result of a call of the bindings, or raises an error for its status."""
    if outcome[0] != 0:
        raise _error(outcome[0])
    return outcome[1] if len(outcome) > 1 else None


@cache
def _api() -> Any:
    api = toolkit.load("cuda.bindings.driver")
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError):
        raise FusecError("the CUDA target needs an NVIDIA driver, and none was found") from None
    if status.name == "CUDA_ERROR_NO_DEVICE":
        raise FusecError("the CUDA target needs a GPU, and the NVIDIA driver has found none")
    _checked((status,))
    if (major := _checked(api.cuDriverGetVersion()) // 1000) < OLDEST_CUDA:
        raise FusecError(f"the CUDA target needs a driver for CUDA {OLDEST_CUDA}, not {major}")
    return api


def current_ordinal() -> int:
    """Returns the calling thread's device, or the first if it has none."""
    status, device = _api().cuCtxGetDevice()
    return int(device) if status == 0 else 0


def ordinal_of(address: int) -> int:
    api = _api()
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(api.cuPointerGetAttribute(attribute, address)))


@cache
def _exporting(base: type) -> type:
    """Returns a subclass of numba's array whose interface is true.

    numba's own hides strides of 0, names no stream for the default one, and is never read-only.
    """

    class DeviceNDArray(base):  # type: ignore[misc]
        is_read_only = False

        @property
        def __cuda_array_interface__(self) -> dict[str, Any]:
            given = super().__cuda_array_interface__
            data, stream = (given["data"][0], self.is_read_only), given["stream"] or LEGACY_STREAM
            return {**given, "strides": tuple(self.strides), "data": data, "stream": stream}

    return DeviceNDArray


class _Entries(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[bool, Any]] = []
        """For each entry, whether it pushed the context, and the former mode of capture."""


class Gpu(Device):
    def __init__(self, ordinal: int) -> None:
        self.api = api = _api()
        self.ordinal = ordinal
        device, attributes = _checked(api.cuDeviceGet(ordinal)), api.CUdevice_attribute
        major, minor = (
            int(_checked(api.cuDeviceGetAttribute(attribute, device)))
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability = major, minor
        self._context = _checked(api.cuDevicePrimaryCtxRetain(device))
        self.context = int(self._context)
        self._entries = _Entries()
        self._kernels: dict[object, int] = {}
        self.launcher, self.clearer, self.context_reader = (
            int(_checked(api.cuGetProcAddress(name, OLDEST_CUDA * 1000, 0)))
            for name in (b"cuLaunchKernel", b"cuMemsetD8Async", b"cuCtxGetCurrent")
        )

    def __enter__(self) -> None:
        api = self.api
        if is_other := int(api.cuCtxGetCurrent()[1] or 0) != self.context:
            _checked(api.cuCtxPushCurrent(self._context))
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = _checked(api.cuThreadExchangeStreamCaptureMode(relaxed))
        self._entries.stack.append((is_other, mode))

    def __exit__(self, *exception: object) -> None:
        has_pushed, mode = self._entries.stack.pop()
        self.api.cuThreadExchangeStreamCaptureMode(mode)
        if has_pushed:
            _checked(self.api.cuCtxPopCurrent())

    def _kernel(self, key: object, build: Callable[[], tuple[bytes, str]]) -> int:
        if key not in self._kernels:
            image, entry = build()
            module = _checked(self.api.cuModuleLoadData(image))
            self._kernels[key] = int(_checked(self.api.cuModuleGetFunction(module, entry.encode())))
        return self._kernels[key]

    def load(self, source: Source, threads: int) -> int:
        build = partial(machine_code, source, threads, self.capability)
        return self._kernel((str(source), threads), build)

    def queue_assertion(self, flag: int, message: str, stream: int) -> None:
        def build() -> tuple[bytes, str]:
            return assemble(assertion.ptx_for(message), self.capability)[0], assertion.ENTRY

        kernel, parameters = self._kernel(message, build), ((flag,), (ctypes.c_void_p,))
        _checked(self.api.cuLaunchKernel(kernel, *[1] * 6, 0, stream, parameters, 0))

    def is_capturing(self, stream: int) -> bool:
        status, state = self.api.cuStreamIsCapturing(stream)
        # The default stream cannot be used while a stream that it waits for is captured.
        if status and status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
            return True
        return bool(_checked((status, state)))

    def may_free(self, stream: int) -> bool:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda and cuda.is_initialized() and cuda.is_current_stream_capturing():
            return False
        return not self.is_capturing(stream)

    @cached_property
    def own_stream(self) -> int:
        flag = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(_checked(self.api.cuStreamCreate(int(flag))))

    def raise_launch_error(self, status: int) -> NoReturn:
        raise _error(self.api.CUresult(status))

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(within=self)

    def multiply(
        self, dtype: DType, shape: Sequence[int], operands: Sequence[Matrices], stream: int
    ) -> None:
        self._cublas.multiply(dtype, shape, operands, stream)

    @cached_property
    def _pool(self) -> Any:
        """A memory pool. The device's default one gives all its memory back at each
        synchronisation.
        """
        api, properties = self.api, self.api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = _checked(api.cuMemPoolCreate(properties))
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        _checked(api.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(POOLED_BYTES)))
        return pool

    def allocate(self, nbytes: int, stream: int) -> int:
        return int(_checked(self.api.cuMemAllocFromPoolAsync(nbytes, self._pool, stream)))

    def free(self, address: int, stream: int) -> None:
        _checked(self.api.cuMemFreeAsync(address, stream))

    def reserve(self, nbytes: int) -> int:
        return int(_checked(self.api.cuMemAlloc(nbytes)))

    def release(self, address: int) -> None:
        # This waits by itself. A wait for the context would end a capture on another thread.
        _checked(self.api.cuMemFree(address))

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        _checked(self.api.cuMemsetD8Async(address, 0, nbytes, stream))

    def upload(self, address: int, host: int, nbytes: int, stream: int) -> None:
        _checked(self.api.cuMemcpyHtoDAsync(address, host, nbytes, stream))

    def download(self, host: int, address: int, nbytes: int, stream: int) -> None:
        _checked(self.api.cuMemcpyDtoHAsync(host, address, nbytes, stream))
        self.synchronize(stream)

    def synchronize(self, stream: int | None = None) -> None:
        api = self.api
        _checked(api.cuCtxSynchronize() if stream is None else api.cuStreamSynchronize(stream))

    def _event(self, stream: int, is_timed: bool) -> Any:
        flags = self.api.CUevent_flags
        chosen = flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING
        event = _checked(self.api.cuEventCreate(int(chosen)))
        _checked(self.api.cuEventRecord(event, stream))
        return event

    def order(self, earlier: int, later: int) -> None:
        event = self._event(earlier, is_timed=False)
        _checked(self.api.cuStreamWaitEvent(later, event, 0))
        _checked(self.api.cuEventDestroy(event))

    def start_timer(self, stream: int) -> Callable[[], float]:
        start = self._event(stream, is_timed=True)

        def stop() -> float:
            _checked(self.api.cuEventSynchronize(end := self._event(stream, is_timed=True)))
            milliseconds = _checked(self.api.cuEventElapsedTime(start, end))
            for event in (start, end):
                _checked(self.api.cuEventDestroy(event))
            return float(milliseconds) / 1000

        return stop

    def array(self, interface: dict[str, Any], owner: object) -> Any:
        if interface["stream"] == LEGACY_STREAM:
            interface = interface | {"stream": None}  # numba's copies then wait, as users expect.
        array = toolkit.numba_cuda().from_cuda_array_interface(interface, owner, sync=False)
        array.__class__, array.is_read_only = _exporting(array.__class__), interface["data"][1]
        return array
