"""The runtime's interface to a GPU. All work is queued on a stream, given as its handle."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fusec.dialects.dtypes import DType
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

    @abstractmethod
    def __enter__(self) -> None:
        """Makes this the calling thread's device, as the methods below need it to be."""

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def load(self, source: Source, threads: int) -> int:
        """Returns the handle of the kernel, compiled and ready to launch."""

    @abstractmethod
    def raise_launch_error(self, status: int) -> NoReturn:
        """Raises the error for a status, other than 0, that the launcher has returned."""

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
    def seconds(self, work: Callable[[], object]) -> float:
        """Returns the time between events on the default stream, before and after the work."""

    @abstractmethod
    def array(self, interface: dict[str, Any], owner: object) -> Any:
        """Returns a numba array over memory that `owner` keeps alive."""


class Allocation:
    """Pooled memory, which goes back in the order of `stream`.

    With no stream it may be used on any, so releasing it waits for the device.
    """

    def __init__(
        self, device: Device, nbytes: int, stream: int | None, kept: object = None
    ) -> None:
        self.address = device.allocate(max(nbytes, 1), stream or DEFAULT_STREAM)
        weakref.finalize(self, _release, device, self.address, stream, kept).atexit = False


def _release(device: Device, address: int, stream: int | None, kept: object) -> None:
    """Frees the memory. `kept` is whatever keeps the stream alive until then."""
    with device:
        if stream is None:
            device.synchronize()
        device.free(address, stream or DEFAULT_STREAM)
