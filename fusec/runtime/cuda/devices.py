"""The devices of this process: its GPUs, or else numba's simulator."""

from collections.abc import Callable
from functools import cache

from fusec.runtime.cuda import cublas, driver
from fusec.runtime.cuda.device import DEFAULT_STREAM, Device
from fusec.runtime.cuda.simulator import Simulator
from fusec.targets.cuda.toolkit import is_simulated


@cache
def device(ordinal: int) -> Device:
    return Simulator() if is_simulated() else driver.Gpu(ordinal)


def ordinal_of(address: int = 0) -> int:
    """Returns the device that has this memory, or with no address the calling thread's."""
    if is_simulated():
        return 0
    return driver.ordinal_of(address) if address else driver.current_ordinal()


def blas_absence() -> str | None:
    """Returns the reason why no device can `multiply`, or None if they can."""
    return None if is_simulated() else cublas.why_missing()


def device_seconds(work: Callable[[], object]) -> float:
    """Returns the current device's time for what the work queues on the default stream."""
    with (current := device(ordinal_of())):
        current.synchronize()
        stop = current.start_timer(DEFAULT_STREAM)
        work()
        return stop()
