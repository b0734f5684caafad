"""`fusec.profile`: the time of each kernel that runs, beside its floor and its source."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from fusec.dialects.errors import FusecValueError
from fusec.dialects.index import Index, Indices, product
from fusec.explain.report import counted, format_lines
from fusec.explain.work import value_at, work_at
from fusec.floor import fetch_seconds, floor_seconds
from fusec.runtime import observing
from fusec.runtime.observing import Product, Site, Summary, Work
from fusec.stopwatch import format_seconds

SHOWN_ROWS, _SHOWN_ITEMS = 25, 4


@dataclass(frozen=True)
class KernelProfile:
    """The totals of a kernel, or of several that differ only in their nodes, as layers do."""

    ops: list[str]
    """The ops as the user wrote them, with composites whole."""
    fusions: list[str]
    """The named fusions in it."""
    calls: int
    seconds: float
    floor: float
    """The least time, in seconds, that the calls could have taken on this machine."""
    bound: str
    """What sets the floor: "memory" or "arithmetic"."""
    launch_seconds: list[float]
    """The time of each of the kernel's launches, in order."""
    lines: list[str]
    """Where the ops came from, as `file:line`."""
    nodes: list[str]
    """The ONNX nodes or torch modules that the ops came from."""
    within: list[str]
    """The loops and branches around it, the outermost first."""
    products: list[str]
    """Each product or convolution as `rows x terms x columns`, at the sizes that took longest."""
    reads: list[str]
    """The shape and type of each tensor that it reads, at those sizes, the largest first."""
    writes: list[str]
    size_count: int
    """The number of different sizes at which it ran."""
    bytes_read: int
    bytes_written: int
    operations: int
    multiply_adds: int
    numbers: list[int]
    """The number that `explain` gives to each of the kernels."""
    target: str
    """"cpu", "cuda" or "numba", or "torch" for an op that the back end has left to torch."""

    @property
    def title(self) -> str:
        """The kernel's name in the table."""
        fusions = f" ({', '.join(self.fusions)})" if self.fusions else ""
        number = f"kernel {self.numbers[0]}{fusions}: " if self.numbers else ""
        return ("in torch: " if self.target == "torch" else number) + counted(self.ops)

    @property
    def lost(self) -> float:
        """The seconds above the floor."""
        return self.seconds - self.floor

    @property
    def share(self) -> float:
        """The floor over the time."""
        return self.floor / self.seconds if self.seconds else 1.0


def _product(x: Product, sizes: Mapping[str, int]) -> str:
    batch, rows, columns = (value_at(n, sizes) for n in (x.batch, x.rows, x.columns))
    terms = "*".join(str(value_at(n, sizes)) for n in x.terms)
    return f"{batch} of " * (batch != 1) + f"{rows} x {terms} x {columns}"


def _tensors(tensors: Iterable[tuple[Indices, str]], sizes: Mapping[str, int]) -> list[str]:
    def count(shape: Iterable[Index]) -> int:
        return value_at(product(shape), sizes)

    ordered = sorted(tensors, key=lambda each: -count(each[0]))
    return ["x".join([*(str(value_at(n, sizes)) for n in shape), kind]) for shape, kind in ordered]


class _Totals:
    """Adds up the launches of equal kernels."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.summaries: list[Summary] = []
        self.launches: dict[int, float] = defaultdict(float)
        self.seconds: dict[tuple[int, ...], float] = defaultdict(float)
        self.calls = Counter[tuple[int, ...]]()

    def add(self, site: Site, sizes: tuple[int, ...], calls: int, seconds: float) -> None:
        self.summaries.append(site.summary)
        self.launches[site.position] += seconds
        self.seconds[sizes] += seconds
        self.calls[sizes] += calls if site.position == 0 else 0

    def _named(self, sizes: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.site.size_names, sizes, strict=True))

    def _floors(self, sizes: Mapping[str, int]) -> tuple[float, float]:
        """Returns the least times for one call's memory traffic, and for its arithmetic."""
        summary, target = self.site.summary, self.site.target
        read, written, operations, multiply_adds = work_at(summary.work, sizes)
        own, whole = (
            value_at(x, sizes) for x in (summary.bytes_fetched, summary.bytes_fetched_by_all)
        )
        moving = max(floor_seconds(read, written, 0, target), fetch_seconds(own, whole, target))
        return moving, floor_seconds(0, 0, operations, target, multiply_adds)

    def row(self) -> KernelProfile:
        summary, target = self.site.summary, self.site.target
        works = [(work_at(summary.work, self._named(x)), n) for x, n in self.calls.items()]
        total = Work(*(sum(work[field] * n for work, n in works) for field in range(4)))
        floors = [(*self._floors(self._named(x)), n) for x, n in self.calls.items()]
        floor = sum(max(moving, computing) * n for moving, computing, n in floors)
        moving = sum(moving * n for moving, _, n in floors)
        sizes = self._named(max(self.seconds, key=self.seconds.__getitem__))
        return KernelProfile(
            ops=list(summary.ops),
            fusions=list(summary.fusions),
            calls=self.calls.total(),
            seconds=sum(self.launches.values()),
            floor=floor,
            bound="arithmetic" if floor > moving else "memory",
            launch_seconds=[seconds for _, seconds in sorted(self.launches.items())],
            lines=list(summary.lines),
            nodes=list(dict.fromkeys(chain.from_iterable(x.nodes for x in self.summaries))),
            within=list(summary.within),
            products=[_product(x, sizes) for x in summary.products],
            reads=_tensors(summary.reads, sizes),
            writes=_tensors(summary.writes, sizes),
            size_count=len(self.seconds),
            numbers=sorted({x.number for x in self.summaries if x.number >= 0}),
            target=target,
            **total._asdict(),
        )


def _some(items: Sequence[str]) -> str:
    more = len(items) - _SHOWN_ITEMS
    return ", ".join(items[:_SHOWN_ITEMS]) + (f" and {more} more" if more > 0 else "")


def _shortened(line: str) -> str:
    """Returns a `file:line` without the working directory or the folder of installed packages."""
    return line.removeprefix(os.getcwd() + os.sep).rpartition("site-packages" + os.sep)[2]


def _cells(*cells: object) -> str:
    return " ".join(f"{cell:>{n}}" for cell, n in zip(cells, (8, 8, 8, 10, 6), strict=True))


def _figures(rows: Sequence[KernelProfile], steps: int) -> str:
    seconds, floor = sum(row.seconds for row in rows), sum(row.floor for row in rows)
    times = (format_seconds(x / steps) for x in (max(seconds - floor, 0), seconds, floor))
    calls = f"{sum(row.calls for row in rows) / steps:.1f}".removesuffix(".0")
    return _cells(*times, f"{floor / seconds if seconds else 1:.0%}", calls)


def _rate(row: KernelProfile) -> str:
    count, unit = row.bytes_read + row.bytes_written, "GB/s"
    if row.bound == "arithmetic":
        count = row.multiply_adds or row.operations
        unit = "G multiply-adds/s" if row.multiply_adds else "G operations/s"
    return f"{count / row.seconds * 1e-9:.3g} {unit}" if count and row.seconds else ""


def _describe(row: KernelProfile, steps: int) -> str:
    launches = [format_seconds(seconds / steps) for seconds in row.launch_seconds]
    shapes = f"{_some(row.reads) or 'scalars'} -> {_some(row.writes) or 'scalars'}"
    if row.size_count > 1:
        shapes += f", of {row.size_count} sizes"
    details = {
        "product": _some(row.products),
        "shapes": shapes if row.reads or row.writes else "",
        "rate": _rate(row),
        "launches": " + ".join(launches) if len(launches) > 1 else "",
        "source": format_lines(map(_shortened, row.lines)),
        "nodes": _some(row.nodes),
        "in": " in ".join(reversed(row.within)),
    }
    below = (f"{'':11}{name + ':':10}{text}" for name, text in details.items() if text)
    return "\n".join([f"{_figures([row], steps)}  {row.title}", *below])


class Profile:
    """The kernels that have run, in any thread, within a `with fusec.profile()`.

    The floors are measured when the rows are first asked for.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may run a kernel too.
        self._runs: dict[tuple[Site, tuple[int, ...]], tuple[int, float]] = {}
        self._started = time.perf_counter()
        self._ended: float | None = None

    def begin(self, site: Site) -> None:
        pass

    def end(self, site: Site, sizes: tuple[int, ...], seconds: float) -> None:
        with self._lock:
            calls, total = self._runs.get((site, sizes), (0, 0.0))
            self._runs[site, sizes] = calls + 1, total + seconds

    @property
    def wall_seconds(self) -> float:
        """The time that the `with` block has taken."""
        return (self._ended or time.perf_counter()) - self._started

    @property
    def kernels(self) -> list[KernelProfile]:
        """The rows of the table, those that lose the most time to the floor first."""
        with self._lock:
            runs = [*self._runs.items()]
        groups: dict[Hashable, _Totals] = {}
        for (site, sizes), (calls, seconds) in runs:
            key = site.summary._replace(number=0, nodes=()), site.target
            groups.setdefault(key, _Totals(site)).add(site, sizes, calls, seconds)
        return sorted((each.row() for each in groups.values()), key=lambda row: -row.lost)

    def table(self, rows: int | None = SHOWN_ROWS, steps: int = 1) -> str:
        """Returns the first rows as text, or all of them if `rows` is None, and the totals.

        If the block repeated its work `steps` times, the table is for one of those.
        """
        if steps < 1:
            raise FusecValueError(f"steps must be at least 1, not {steps}")
        wall, kernels = format_seconds(self.wall_seconds / steps), self.kernels
        if not kernels:
            return "No kernel ran."
        lines = [_cells("lost", "time", "floor", "floor/time", "calls") + "  kernel"]
        shown, rest = kernels[:rows], kernels[len(kernels[:rows]) :]
        lines += (_describe(row, steps) for row in shown)
        if rest:
            lines.append(f"{_figures(rest, steps)}  {len(rest)} more")
        return "\n".join([*lines, f"{_figures(kernels, steps)}  all, in {wall} of wall time"])

    def __str__(self) -> str:
        return self.table()


@contextmanager
def profile() -> Iterator[Profile]:
    """Records every kernel that runs within the block, through any front end and in any thread."""
    recorded = Profile()
    try:
        with observing.everywhere(recorded):
            yield recorded
    finally:
        recorded._ended = time.perf_counter()
