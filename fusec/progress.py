"""Tells someone at a terminal that a long job is still going."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

QUIET_SECONDS = 1.0
TICK_SECONDS = 0.25
_CLEAR_LINE = "\r\x1b[K"


def _show(title: str, terminal: TextIO, done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(QUIET_SECONDS):
        return
    while not done.is_set():
        elapsed = time.monotonic() - started
        print(f"{_CLEAR_LINE}fusec: {title} ({elapsed:.0f} s)", end="", file=terminal, flush=True)
        done.wait(TICK_SECONDS)
    print(_CLEAR_LINE, end="", file=terminal, flush=True)


@contextmanager
def progress(title: str) -> Iterator[None]:
    """Shows one line of progress on stderr, if that is a terminal, and wipes it at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    # A line that wraps could not be wiped.
    title = title if len(title) <= 60 else f"{title[:12]}...{title[-45:]}"
    thread = threading.Thread(target=_show, args=(title, sys.stderr, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
