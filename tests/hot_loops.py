"""Finds the loops in which a program spends its time, and the slow instructions in them.

Nothing is run, so any processor's code can be checked on any host. The IR gives the number of times
that each loop and branch is taken at given sizes. LLVM's comments on the assembly say which one
each block came from, which loop it is in, and which moves are spills.
"""

import math
import random
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from xdsl.context import Context

from fusec.costs import NEGLIGIBLE
from fusec.dialects import host, loop
from fusec.dialects.index import evaluate, names
from fusec.lowering.calls import calls_by_kernel, kernels, launch_of, size_arguments
from fusec.targets.cpu.codegen import assembly
from fusec.targets.cpu.emitter.kernel import llvm_ir_of, scope_names

SAMPLES = 48
LONGEST_SERIAL = 1_000_000
"""The most instructions that may be left to one thread. They take about 100 microseconds."""
_X86_FLOAT = r"v?(add|sub|mul|div|min|max|sqrt|u?comi|cmp\w*|fn?m(add|sub)\d+)s[sd]\s"
FAULTS = {
    "x86_64": {
        "gather": r"v\w*(gather|scatter)|v?(insertps|pinsr[bwdq]|movhp[sd])\s(?!\$0,).*\(.*\),"
        r"|v?(extractps|pextr[bwdq])\s.*\)|mov(s[sd]|d)\s+\S*\(\S*\), %xmm(?!.*Reload)",
        "division": r"i?div[bwlq]\s",
        "scalar fallback": rf"{_X86_FLOAT}|v?(pinsr|pextr)[bwdq]\s[^(]*$|callq",
        "spill": r".*[xyz]mm\d+, .*Spill",
    },
    "aarch64": {
        "gather": r"(ld|st)1\s.*\}\[[1-9]",
        "division": r"[su]div\s",
        "scalar fallback": r"f(add|sub|mul|div|n?madd|n?msub|max\w*|min\w*|sqrt|cmp)\s+[sd]\d"
        r"|blr?\s",
        "spill": r"st(u?r|p)\s+q.*Spill",
    },
}
"""For each architecture, the pattern of each kind of slow instruction."""
WEIGHTS = {"gather": 2, "division": 8, "scalar fallback": 1, "spill": 2}
"""The least time of each, in ordinary instructions. A lane is loaded and then moved, and what is
spilled is loaded back."""
_SSE_BROADCAST = re.compile(r"(shufps|pshufd)\s+\$0,|(unpcklpd|movlhps)\s+(%xmm\d+), \3\b")
"""The second half of a broadcast on SSE, whose first half looks like the load of one lane."""
_WHOLE_GATHER = re.compile(r"v\w*(gather|scatter)|call|blr?\s")
_WHOLE_GATHER_WEIGHT = 16
_BLOCK = re.compile(r"^(?:\.L(BB\w+):|(?:#|//) %bb\.\d+:)", re.MULTILINE)
_SCOPE = re.compile(r"%b\d+\.([a-z]+\d*)")


def _value(index, known):
    """Evaluates an index, with 0 for what only data could give."""
    return evaluate(index, {name: known.get(name, 0) for name in names(index)})


def _follow(scope, known, weight, counts, draw):
    """Follows one random iteration of each loop, which stands for all of them."""
    counts[scope] += weight
    for op in scope.body.ops:
        if isinstance(op, loop.Define):
            known[op.var.text] = _value(op.at, known)
        elif isinstance(op, loop.For):
            if steps := range(*(_value(x, known) for x in (op.start, op.stop, op.step))):
                inner = known | {op.var.text: steps[int(draw() * len(steps))]}
                _follow(op, inner, weight * len(steps), counts, draw)
        elif isinstance(op, loop.If):
            # A branch on data is a rare path, unless it holds loops.
            is_rare = op.operands and not any(isinstance(x, loop.For) for x in op.walk())
            if not is_rare and all(_value(x, known) >= 0 for x in op.when):
                _follow(op, known, weight, counts, draw)


def scope_counts(kernel, calls, sizes):
    """Returns an estimate of the times that each scope of a kernel runs, by the scope's name."""
    counts, draw = Counter(), random.Random(0).random
    for call in calls:
        given = {name: _value(x, sizes) for name, x in size_arguments(kernel, call).items()}
        for _ in range(SAMPLES):
            known, tasks = dict(given), 1
            for name, extent in loop.by_name(kernel.grid).items():
                tasks *= (count := _value(extent, given))
                known[name] = int(draw() * count)
            _follow(kernel, known, tasks / SAMPLES, counts, draw)
    return {name: counts[op] for op, name in scope_names(kernel).items()}


@dataclass
class Loop:
    """The instructions of a loop, without those of the loops inside it, and their counts."""

    name: str
    architecture: str
    tasks: int = 0
    """The tasks of the smallest launch that runs the loop."""
    lines: list[tuple[str, float]] = field(default_factory=list)

    def slow(self, kind):
        """Returns the time in instructions of one kind."""
        pattern = re.compile(FAULTS[self.architecture][kind])
        spread = sum(count for line, count in self.lines if _SSE_BROADCAST.match(line))
        time = sum(
            count * (_WHOLE_GATHER_WEIGHT if _WHOLE_GATHER.match(line) else WEIGHTS[kind])
            for line, count in self.lines
            if pattern.match(line)
        )
        return max(time - spread * WEIGHTS[kind], 0) if kind == "gather" else time

    @property
    def time(self):
        return sum(count for _, count in self.lines)

    def __str__(self):
        return "\n".join([self.name, *(f"{count:12.0f}  {line}" for line, count in self.lines)])


def loops_in(listing, counts, architecture):
    """Returns the loops of a listing with LLVM's comments, given the count of each scope."""
    _, *parts = _BLOCK.split(listing)
    blocks, headers = [], {}
    for label, text in zip(parts[::2], parts[1::2], strict=True):
        scope = found[1] if (found := _SCOPE.search(text.partition("\n")[0])) else None
        if "Loop Header" in text:
            headers[label] = scope
            blocks.append((label, scope, text))
        elif found := re.search(r"in Loop: Header=(\w+)", text):
            blocks.append((found[1], scope, text))
    scopes = defaultdict(set)
    for header, scope, _ in blocks:
        scopes[header].add(scope)
    loops = {}
    for header, scope, text in blocks:
        own = headers[header] or min(filter(None, scopes[header]), key=_number, default=None)
        # A loop's preheader has its name, but lies outside it.
        count = min(counts.get(scope, 0), counts.get(own, 0))
        lines = [x.strip() for x in text.splitlines() if re.match(r"\t[a-z]", x)]
        found = loops.setdefault(header, Loop(f"{header} ({own})", architecture))
        found.lines += [(line, count) for line in lines if count]
    return list(loops.values())


def _number(scope):
    return int(re.sub(r"\D", "", scope) or sys.maxsize)


def _tasks(launch, by_symbol, sizes):
    count = 0
    for call in launch.calls:
        kernel = by_symbol[call.kernel]
        given = {name: _value(x, sizes) for name, x in size_arguments(kernel, call).items()}
        count += math.prod(_value(extent, given) for _, extent in kernel.grid)
    return count


def loops_of(module, target, sizes):
    """Returns the loops of every kernel in a module that has been lowered for the target."""
    known = dict(sizes)
    for op in module.walk():
        if isinstance(op, host.Define):
            known[str(op.size)] = _value(op.value, known)
    loops = []
    for kernel, calls in calls_by_kernel(module).items():
        listing = assembly(llvm_ir_of(kernel, kernel.symbol), target)
        tasks = min(_tasks(launch_of(call), kernels(module), known) for call in calls)
        for each in loops_in(listing, scope_counts(kernel, calls, known), target.architecture):
            each.name, each.tasks = f"{kernel.symbol}, {each.name}", tasks
            loops.append(each)
    return loops


def cliffs(loops):
    """Returns (kind, loop, share) for each kind of slow instruction that is not negligible.

    The share is their time over that of the whole program. The loop is the one with most of them.
    """
    total, found = sum(each.time for each in loops), []
    assert total, "no loop runs"
    for kind in WEIGHTS:
        times = [each.slow(kind) for each in loops]
        if sum(times) * NEGLIGIBLE > total:
            found.append((kind, loops[times.index(max(times))], sum(times) / total))
    serial = [each for each in loops if each.tasks == 1]
    if (time := sum(each.time for each in serial)) > max(LONGEST_SERIAL, total / NEGLIGIBLE):
        found.append(("one thread", max(serial, key=lambda each: each.time), time / total))
    return found


def apply_passes(module, passes):
    for each in passes:
        each.apply(Context(), module)
