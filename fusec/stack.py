"""Gives deep recursion room on CPython's stack of frames.

That stack grows by chunks of 16 KiB, and frees a chunk as soon as it is empty. A compiler that
recurses to and fro across the end of one makes two system calls and a page fault each time.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def with_room(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls the function with half a megabyte of that stack in one chunk."""
    return function(*args, **kwargs)


# A frame of just over 512 KiB gets a chunk of 1 MiB. Pages that are never touched cost nothing.
with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 16)
