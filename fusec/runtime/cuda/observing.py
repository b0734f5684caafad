"""Times a GPU's launches for observers, with an event before and after each."""

import threading
from collections.abc import Callable

from fusec.runtime import callbacks
from fusec.runtime.bytecode import Number
from fusec.runtime.cuda.device import Device
from fusec.runtime.observing import Sites, observers


class _Running(threading.local):
    stop: Callable[[], float] | None = None


class GpuSites(Sites):
    """The host waits for each launch that it observes. One that is captured does not run yet."""

    def __init__(self, registers: callbacks.Names, device: Device) -> None:
        super().__init__(registers, "cuda")
        self.device, self.running = device, _Running()
        self.stream: Number = 0

    def __call__(self, number: int, has_ended: int, frame: int, nanoseconds: int) -> None:
        stream, stop = callbacks.read(frame, self.stream), self.running.stop
        self.running.stop = None
        if has_ended and stop is not None:
            super().__call__(number, has_ended, frame, round(stop() * 1e9))
        elif not has_ended and observers() and not self.device.is_capturing(stream):
            super().__call__(number, has_ended, frame, 0)
            self.running.stop = self.device.start_timer(stream)
