"""Keeps Python's cycle collector out of the way of a compile."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing_threads: set[int] = set()
"""The threads that have paused the collector.

Only one that finds it running pauses it, and that thread starts it again.
"""


def _resume_in_child() -> None:
    if _pausing_threads - {threading.get_ident()}:
        _pausing_threads.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)


@contextmanager
def paused_collector() -> Iterator[None]:
    """Pauses the cycle collector.

    IR is a web of small objects, and scanning it again and again takes a third of the time.
    """
    if not gc.isenabled():
        yield
        return
    try:
        _pausing_threads.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


@contextmanager
def tenured_objects() -> Iterator[None]:
    """Pauses the collector, and then moves all that is new to its oldest generation, unscanned.

    That suits an import, whose objects all live on. Freezing and thawing them makes the move, so it
    is left out if the program has frozen objects of its own.
    """
    with paused_collector():
        yield
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
