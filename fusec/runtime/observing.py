"""Tells observers, such as a profile, about each launch that runs.

A plan has an OBSERVE before and after each launch, which does nothing unless `COUNT` is positive.
So code that is compiled already, or comes from the cache, can be observed as it is.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Generic, NamedTuple, Protocol, TypeVar

from xdsl.ir import Operation

from fusec.dialects import host
from fusec.dialects.index import Index, Indices, names
from fusec.dialects.literals import LiteralAttr
from fusec.runtime import callbacks

_SUMMARY = "summary"
T = TypeVar("T")


class Work(NamedTuple, Generic[T]):
    """What one run of a kernel must do. Arithmetic in f64 counts twice."""

    bytes_read: T
    bytes_written: T
    operations: T
    multiply_adds: T
    """The terms of its products and convolutions, which are among the `operations`."""


class Product(NamedTuple):
    """The sizes of a matrix product, or of a convolution as the product that it is."""

    batch: Index
    rows: Index
    terms: Indices
    columns: Index


class Summary(NamedTuple):
    """Describes a kernel in terms of the user's program. It outlives the ops that it describes."""

    number: int = -1
    """The kernel's number in the report of `explain`, or -1 for work that lowering has added."""
    fusions: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    """The ops as the user wrote them, with composites whole."""
    lines: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    within: tuple[str, ...] = ()
    products: tuple[Product, ...] = ()
    reads: tuple[tuple[Indices, str], ...] = ()
    """The shape and type of each tensor that it reads, but for scalars."""
    writes: tuple[tuple[Indices, str], ...] = ()
    work: Work[Index] = Work(0, 0, 0, 0)
    bytes_fetched: Index = 0
    """The bytes of arguments and weights that it is the first in a call to read."""
    bytes_fetched_by_all: Index = 0
    """The same for the whole call, which decides the cache that the next call finds them in."""

    def size_names(self) -> list[str]:
        sizes = [*self.work, *(n for shape, _ in (*self.reads, *self.writes) for n in shape)]
        sizes += self.bytes_fetched, self.bytes_fetched_by_all
        sizes += (n for x in self.products for n in (x.batch, x.rows, *x.terms, x.columns))
        return sorted({name for size in sizes for name in names(size)})


def set_summary(launch: Operation, summary: Summary, position: int) -> None:
    """Notes that the op is the launch at this position among those of a kernel."""
    launch.attributes[_SUMMARY] = LiteralAttr((summary, position))


class Site:
    """A launch in a program, or the clearing of a buffer."""

    def __init__(self, summary: Summary, position: int, target: str) -> None:
        self.summary, self.position, self.target = summary, position, target
        self.size_names = summary.size_names()

    @classmethod
    def of(cls, op: Operation, target: str) -> "Site":
        if isinstance(op, host.Buffer):
            return cls(Summary(ops=("clear",), work=Work(0, op.capacity, 0, 0)), 0, target)
        stated = op.attributes[_SUMMARY]
        assert isinstance(stated, LiteralAttr)
        return cls(*stated.data, target)  # type: ignore[misc, call-arg]


class Observer(Protocol):
    """Its methods are called on the thread that makes the call."""

    def begin(self, site: Site) -> None: ...

    def end(self, site: Site, sizes: tuple[int, ...], seconds: float) -> None:
        """Takes the value of each of the site's `size_names`, and the time of the launch."""


COUNT = ctypes.c_int64(0)
"""The number of observers of all threads, which each native call reads once."""
_lock = threading.RLock()
_everywhere: list[Observer] = []


class _Own(threading.local):
    observers: tuple[Observer, ...] = ()
    is_private = False
    relabel: Callable[[Site], Site] | None = None


_own = _Own()


def _count(change: int) -> None:
    with _lock:
        COUNT.value += change


def observers() -> tuple[Observer, ...]:
    """Returns the observers of the calling thread."""
    return _own.observers if _own.is_private else (*_own.observers, *_everywhere)


@contextmanager
def everywhere(observer: Observer) -> Iterator[None]:
    """Observes the calls of every thread."""
    _everywhere.append(observer)
    _count(1)
    try:
        yield
    finally:
        _count(-1)
        _everywhere.remove(observer)


@contextmanager
def here(observer: Observer | None, is_private: bool = False) -> Iterator[None]:
    """Observes this thread's calls. With `is_private`, no other observer sees them."""
    outer, added = (_own.observers, _own.is_private), () if observer is None else (observer,)
    _own.observers = added if is_private else (*_own.observers, *added)
    _own.is_private |= is_private
    _count(len(added))
    try:
        yield
    finally:
        _count(-len(added))
        _own.observers, _own.is_private = outer


@contextmanager
def relabelled(relabel: Callable[[Site], Site]) -> Iterator[None]:
    """Changes the sites whose ends this thread reports, for a program that has several uses."""
    outer, _own.relabel = _own.relabel, relabel
    try:
        yield
    finally:
        _own.relabel = outer


def begin(site: Site) -> None:
    for observer in observers():
        observer.begin(site)


def end(site: Site, sizes: Mapping[str, int], seconds: float) -> None:
    """Reports a launch. A size that has no value where it runs counts as 1."""
    values = tuple([sizes.get(name, 1) for name in site.size_names])
    site = site if _own.relabel is None else _own.relabel(site)
    for observer in observers():
        observer.end(site, values, seconds)


class Sites:
    """The function that a plan's OBSERVEs call. It makes each `Site` when it is first observed."""

    def __init__(self, registers: callbacks.Names, target: str) -> None:
        self.registers, self.target = registers, target
        self.ops: list[Operation] = []
        self._sites: dict[int, Site] = {}

    def __call__(self, number: int, has_ended: int, frame: int, nanoseconds: int) -> None:
        if (site := self._sites.get(number)) is None:
            site = self._sites[number] = Site.of(self.ops[number], self.target)
        if not has_ended:
            return begin(site)
        known = (name for name in site.size_names if name in self.registers)
        end(site, {x: callbacks.read(frame, self.registers[x]) for x in known}, nanoseconds * 1e-9)
