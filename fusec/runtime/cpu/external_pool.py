"""Runs launches on another library's OpenMP threads.

Idle threads spin for a while. Two pools that took turns would each run beside the other's spinning.
"""

import ctypes
from typing import NamedTuple

from llvmlite import ir

from fusec.runtime.cpu import threads
from fusec.runtime.cpu.ir_builder import Code, Word, subroutine
from fusec.runtime.cpu.state import State, Table
from fusec.runtime.cpu.threads import LINE_WORDS, Pool
from fusec.targets.cpu.engine import function_address

_THREAD_NUMBER = Pool.GENERATION
"""The word of a team's `Pool` that holds `omp_get_thread_num`. A team has no generations."""


class OpenMp(NamedTuple):
    """The addresses of `GOMP_parallel`, `omp_get_thread_num`, and what each thread runs."""

    parallel: int
    thread_number: int
    member: int


def find_openmp(library: str) -> OpenMp | None:
    """Returns the runtime that a shared library is linked to, if it has GNU's interface."""
    handle = ctypes.CDLL(library)
    try:
        start, number = handle.GOMP_parallel, handle.omp_get_thread_num
    except AttributeError:
        return None
    return OpenMp(_address(start), _address(number), function_address("member", _emit_member))


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _emit_member(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 1)
    (team,) = code.arguments
    threads.emit_drain(code, team, code.call(team[_THREAD_NUMBER]) & 0xFFFFFFFF)
    code.return_()


@subroutine
def run_on_team(code: Code, state: Word) -> None:
    """Runs every item of the call's job."""
    table, size = state[State.TABLE], state[State.THREADS]
    team = code.stack_words(size * LINE_WORDS + Pool.FIRST_SLOT)
    team[Pool.THREADS], team[_THREAD_NUMBER] = size, table[Table.THREAD_NUMBER]
    threads.emit_partition(code, team, state)
    code.call(table[Table.PARALLEL], table[Table.MEMBER], team, size, 0)
