"""`fusec bench`: the time of each kernel beside its floor, the roofline bound."""

from collections.abc import Sequence
from functools import partial

from fusec.api.compiled import CompiledFunction
from fusec.dialects.dtypes import Array
from fusec.floor import BENCHES
from fusec.profiling import profile
from fusec.progress import progress
from fusec.runtime.cpu.threads import thread_count
from fusec.stopwatch import format_seconds, seconds_per_call, wall_seconds

_PROFILED_SECONDS, _MOST_CALLS = 0.2, 1000


def bench(compiled: CompiledFunction, arrays: Sequence[Array]) -> None:
    how = BENCHES[compiled.target]
    call = partial(compiled, *map(how.place, arrays))
    where = "on the GPU" if compiled.target == "cuda" else f"{thread_count()} threads"
    with progress("compiling"):
        first = wall_seconds(call)
    print(f"first call {format_seconds(first)}, {where}")
    whole = seconds_per_call(call, clock=how.clock)
    print(f"whole call {format_seconds(whole)}")
    count = min(max(round(_PROFILED_SECONDS / whole), 1), _MOST_CALLS)
    with profile() as recorded:
        for _ in range(count):
            call()
    print(recorded.table(rows=None, steps=count))
