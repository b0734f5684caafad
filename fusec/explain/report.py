"""The report, as data, as text and as a picture."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def counted(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def format_lines(lines: Iterable[str]) -> str:
    """Returns some `file:line`s with each file named once."""
    by_file: dict[str, list[str]] = {}
    for file, _, line in (place.rpartition(":") for place in lines):
        by_file.setdefault(file, []).append(line)
    return "; ".join(f"{file}:{','.join(numbers)}" for file, numbers in by_file.items())


def _number_of(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _quoted(text: str) -> str:
    """Returns a DOT string that shows the text as it is."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return '"' + "\\n".join(escaped.splitlines()) + '"'


@dataclass(frozen=True)
class Launch:
    """One job for the threads or the GPU, or one call of a library."""

    kernel: int | None
    """The number of the kernel that it belongs to. A copy that lowering adds may have none."""
    work: str
    calls: list[str]
    """The symbol of the compiled function for each loop nest that it runs."""
    within: list[str]
    """The loops and branches around it, the outermost first."""
    slow_paths: Callable[[], list[str]] = field(default=list, compare=False, repr=False)
    """A function that describes its slow paths. It takes as long as the rest of the report."""

    def __str__(self) -> str:
        return self.work + (f" ({len(self.calls)} nests)" if len(self.calls) > 1 else "")


@dataclass(frozen=True)
class KernelReport:
    number: int
    fusions: list[str]
    """The named fusions in it."""
    ops: list[str]
    """The ops as the user wrote them, with composites whole."""
    lines: list[str]
    """Where those ops came from, as `file:line`."""
    nodes: list[str]
    """The nodes that those ops came from, if the source has no lines."""
    bytes_before: int
    """The bytes that the ops would read and write if each were a kernel."""
    bytes_read: int
    bytes_written: int
    instructions: int
    """A rough count of the arithmetic, per lane."""
    placement: str
    within: list[str]
    """The loops and branches around it, the outermost first. Bytes are for one step."""
    multiply_adds: int = 0
    """The terms of its products and convolutions, which are among the `instructions`."""
    plain_products: list[str] = field(default_factory=list)
    """A description of each product that is a plain sum, though it reuses both operands."""

    @property
    def bytes_after(self) -> int:
        return self.bytes_read + self.bytes_written

    @property
    def title(self) -> str:
        notes = self.fusions if self.placement == "native" else [self.placement]
        return f"kernel {self.number}" + (f" ({', '.join(notes)})" if notes else "")

    def __str__(self) -> str:
        return self.describe([])

    def describe(self, launches: Sequence[Launch]) -> str:
        source = format_lines(self.lines)
        moved = f"{format_bytes(self.bytes_before)} unfused, {format_bytes(self.bytes_after)} fused"
        below = f"\n{'':10}".join
        rows = {"ops": counted(self.ops), "source": source, "nodes": below(self.nodes)}
        rows |= {"in": below(self.within), "moves": moved, "launch": below(map(str, launches))}
        return "\n".join([self.title, *(f"  {k + ':':8}{v}" for k, v in rows.items() if v)])


@dataclass(frozen=True)
class Boundary:
    """A tensor that one kernel stores for others."""

    producer: int
    consumers: list[int]
    value: str
    reason: str

    def __str__(self) -> str:
        readers = ", ".join(map(str, self.consumers)) or "control flow"
        return f"kernel {self.producer} -> {readers}: {self.value}\n  {self.reason}"


@dataclass(frozen=True)
class Node:
    """An argument, op or result in the picture."""

    label: str
    kernel: int | None
    sources: list[int]


@dataclass(frozen=True)
class Report:
    kernels: list[KernelReport]
    boundaries: list[Boundary]
    refusals: list[str]
    """Named fusions that nearly matched, each with its reason."""
    nodes: list[Node]
    launches: list[Launch]
    """All that a call launches, in order. One in a loop or a branch is listed once."""
    breaks: list[str] = field(default_factory=list)
    """Each call of a jitted function that is left to NumPy or Python, with its line."""
    loops: list[str] = field(default_factory=list)
    """What has become of each loop, and why."""

    def launches_by_kernel(self) -> dict[int | None, list[Launch]]:
        found: dict[int | None, list[Launch]] = defaultdict(list)
        for launch in self.launches:
            found[launch.kernel].append(launch)
        return found

    @property
    def slow_paths(self) -> list[str]:
        """Each fallback of the CPU's kernels, as from a vector load to a gather."""
        found = [(kernel.number, x) for kernel in self.kernels for x in kernel.plain_products]
        found += (
            (launch.kernel, x)
            for launch in self.launches
            if launch.kernel is not None
            for x in launch.slow_paths()
        )
        return [f"kernel {number}: {what}" for number, what in sorted(set(found))]

    def __str__(self) -> str:
        before = format_bytes(sum(kernel.bytes_before for kernel in self.kernels))
        after = format_bytes(sum(kernel.bytes_after for kernel in self.kernels))
        count = _number_of(len(self.kernels), "kernel", "kernels")
        count += f" in {_number_of(len(self.launches), 'launch', 'launches')}"
        if nested := sum(bool(launch.within) for launch in self.launches):
            count += f" ({nested} in loops or branches)"
        sections = [f"{count}, moving {after} where the unfused ops move {before}"]
        if self.breaks:
            sections = ["\n".join(["Not compiled:", *self.breaks]), *sections[: bool(self.kernels)]]
        by_kernel = self.launches_by_kernel()
        sections += (kernel.describe(by_kernel[kernel.number]) for kernel in self.kernels)
        if by_kernel[None]:
            sections.append("\n".join(["Other launches:", *map(str, by_kernel[None])]))
        if self.loops:
            sections.append("\n".join(["Loops:", *self.loops]))
        if self.boundaries:
            sections.append("\n".join(["Not fused:", *map(str, self.boundaries)]))
        if slow_paths := self.slow_paths:
            sections.append("\n".join(["Slow paths:", *slow_paths]))
        if self.refusals:
            sections.append("\n".join(["Near misses:", *self.refusals]))
        return "\n\n".join(sections)

    def dot(self) -> str:
        """Returns the graph in Graphviz's language, with a box around each kernel."""
        inside: dict[int | None, list[str]] = {}
        for number, node in enumerate(self.nodes):
            shape = "plaintext" if node.kernel is None else "ellipse"
            line = f"n{number} [label={_quoted(node.label)}, shape={shape}];"
            inside.setdefault(node.kernel, []).append(line)
        lines = inside.get(None, [])
        for kernel in self.kernels:
            lines.append(f"subgraph cluster_{kernel.number} {{")
            body = [f"label={_quoted(kernel.title)};", *inside.get(kernel.number, [])]
            lines += [*(f"  {line}" for line in body), "}"]
        lines += [f"n{s} -> n{n};" for n, node in enumerate(self.nodes) for s in node.sources]
        return "\n".join(["digraph fusec {", *(f"  {line}" for line in lines), "}"])


def joined(reports: Iterable[Report]) -> Report:
    """Returns one report on functions that run one after another."""
    whole = Report([], [], [], [], [])
    for report in reports:
        first, first_node = len(whole.kernels), len(whole.nodes)
        whole.kernels.extend(replace(k, number=first + k.number) for k in report.kernels)
        whole.boundaries.extend(
            replace(b, producer=first + b.producer, consumers=[first + n for n in b.consumers])
            for b in report.boundaries
        )
        whole.launches.extend(
            x if x.kernel is None else replace(x, kernel=first + x.kernel) for x in report.launches
        )
        whole.refusals.extend(report.refusals)
        whole.loops.extend(report.loops)
        for node in report.nodes:
            kernel = None if node.kernel is None else first + node.kernel
            whole.nodes.append(Node(node.label, kernel, [first_node + n for n in node.sources]))
    return whole
