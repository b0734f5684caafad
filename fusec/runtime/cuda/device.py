"""The runtime's interface to a GPU. All work is queued on a stream, given as its handle."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from xdsl.ir import Attribute

from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.targets.python.source import Source

DEFAULT_STREAM = 0
LEGACY_STREAM = 1
"""The default stream's name in the array interface, where None says that no work is queued."""
Matrices = Sequence[int]
"""Column-major matrices: their address, whether they are transposed, their leading dimension, and
the stride from one to the next."""


class Device(ABC):
    launcher: int
    """The address of a C function like `cuLaunchKernel`, which plans call directly."""
    capability = 9, 0
    """The compute capability. A stand-in acts as an H100."""
    clearer = 0
    """The address of one like `cuMemsetD8Async`, if plans may call that in place of `clear`."""
    context, context_reader = 0, 0
    """The device's context, if it has one, and the address of a function like `cuCtxGetCurrent`."""
    own_stream = DEFAULT_STREAM
    """A stream that is never captured, and that has none of the user's work to wait for."""

    @abstractmethod
    def __enter__(self) -> None:
        """Makes this the calling thread's device, as the methods below need it to be.

        Until the exit, the thread may also allocate and wait while other streams are captured.
        """

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def load(self, source: Source, threads: int) -> int:
        """Returns the handle of the kernel, compiled and ready to launch."""

    @abstractmethod
    def raise_launch_error(self, status: int) -> NoReturn:
        """Raises the error for a status, other than 0, that a C function has returned."""

    @abstractmethod
    def multiply(
        self, dtype: DType, shape: Sequence[int], operands: Sequence[Matrices], stream: int
    ) -> None:
        """Has the library multiply the first two operands into the third.

        The shape is the number of products, and their rows, columns and depth.
        """

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> int:
        """Returns the address of new memory from a pool."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, host: int, nbytes: int, stream: int) -> None:
        """Copies to the device. The host's memory may be reused on return, unless it is pinned."""

    @abstractmethod
    def download(self, host: int, address: int, nbytes: int, stream: int) -> None:
        """Copies to the host, and waits for the stream."""

    @abstractmethod
    def synchronize(self, stream: int | None = None) -> None:
        """Waits for a stream, or for all."""

    @abstractmethod
    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for what another has queued so far. The host does not wait."""

    @abstractmethod
    def start_timer(self, stream: int) -> Callable[[], float]:
        """Returns a function that waits for the stream, and gives the seconds since now."""

    @abstractmethod
    def array(self, interface: dict[str, Any], owner: object) -> Any:
        """Returns a numba array over memory that `owner` keeps alive."""

    def reserve(self, nbytes: int) -> int:
        """Returns the address of new memory for any stream."""
        return self.allocate(nbytes, DEFAULT_STREAM)

    def release(self, address: int) -> None:
        """Frees what `reserve` gave, after waiting for the work that may use it."""
        self.free(address, DEFAULT_STREAM)

    def is_capturing(self, stream: int) -> bool:
        """Returns whether work on the stream goes into a CUDA graph, and is not run."""
        return False

    def may_free(self, stream: int) -> bool:
        """Returns False during any capture that this thread can tell of."""
        return True

    def keep(self, owner: object) -> None:
        """Keeps an object for ever, since no one says when a CUDA graph is last replayed."""
        _captured[id(owner)] = owner

    def queue_assertion(self, flag: int, message: str, stream: int) -> None:
        """Makes the device fail if the byte at `flag` is set. Only a capture needs this."""
        raise NotImplementedError


_captured: dict[int, object] = {}


def not_capturable(cause: str, place: Attribute | None = None) -> FusecError:
    return FusecError(f"a CUDA graph cannot capture this call, because {cause}", place)


class Allocation:
    """Pooled memory, which goes back in the order of `stream`.

    With no stream it may be used on any, so releasing it waits for the device. `kept` is whatever
    keeps the stream alive until then.
    """

    def __init__(
        self, device: Device, nbytes: int, stream: int | None, kept: object = None
    ) -> None:
        nbytes, is_captured = max(nbytes, 1), stream is not None and device.is_capturing(stream)
        if stream is None or is_captured:
            self.address = device.reserve(nbytes)
        else:
            self.address = device.allocate(nbytes, stream)
        if not is_captured:  # Every replay uses what a CUDA graph was given.
            weakref.finalize(self, _release, device, self.address, stream, kept).atexit = False


def upload_for_any_stream(device: Device, host: int, nbytes: int) -> Allocation:
    """Returns a finished copy on the device. Making it leaves any capture intact."""
    with device:
        memory = Allocation(device, nbytes, None)
        if nbytes:
            device.upload(memory.address, host, nbytes, device.own_stream)
            device.synchronize(device.own_stream)
    return memory


_unfreed: deque[tuple[Device, int, int | None, object]] = deque()


def _release(device: Device, address: int, stream: int | None, kept: object) -> None:
    """Frees the memory. During a capture it leaves that to a later release."""
    _unfreed.append((device, address, stream, kept))
    with suppress(IndexError):  # Another thread may take the last.
        for _ in range(len(_unfreed)):
            device, address, stream, kept = entry = _unfreed.popleft()
            with device:
                if not device.may_free(stream or DEFAULT_STREAM):
                    _unfreed.append(entry)
                    return
                device.release(address) if stream is None else device.free(address, stream)
