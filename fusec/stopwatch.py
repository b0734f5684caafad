"""Times calls."""

import statistics
import time
from collections.abc import Callable
from functools import partial

_SAMPLE_SECONDS = 2e-3


Work = Callable[[], object]


def wall_seconds(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _repeat(call: Work, count: int) -> None:
    for _ in range(count):
        call()


def seconds_per_call(
    call: Work, budget: float = 0.2, clock: Callable[[Work], float] = wall_seconds
) -> float:
    """Returns the median time of a call, over batches of calls after a warm-up."""
    call()
    count = 1
    samples: list[float] = []
    deadline = time.perf_counter() + budget
    while len(samples) < 5 or time.perf_counter() < deadline:
        elapsed = clock(partial(_repeat, call, count))
        if elapsed < _SAMPLE_SECONDS and not samples:
            count *= 4
        else:
            samples.append(elapsed / count)
    return statistics.median(samples)


def format_seconds(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"
