"""Makes a plan: the bytecode that runs a program at any size, and the table that describes it."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusec import recycling
from fusec._private.numpy import NEW_FROM_DESCR, SET_BASE_OBJECT, api_function
from fusec.dialects.dtypes import Array
from fusec.dialects.index import Index, substitute
from fusec.dialects.ports import argument_specs, given_strides
from fusec.dialects.tensors import Spec
from fusec.runtime import observing
from fusec.runtime.bytecode import Assembler, Evaluator, Label, Number, Opcode
from fusec.runtime.cpu import blocks, threads
from fusec.runtime.cpu.external_pool import OpenMp
from fusec.runtime.cpu.interpreter import interpreter_address
from fusec.runtime.cpu.program import CpuProgram
from fusec.runtime.cpu.signals import MAIN_THREAD_ADDRESS, NOT_RUN
from fusec.runtime.cpu.state import Table
from fusec.runtime.cpu.translation import CpuTranslator, ForeignResult
from fusec.runtime.matching import NUMPY, Convention, Matcher


class Foreign(NamedTuple):
    """How a plan runs for another library: on its tensors, and on its OpenMP threads if any."""

    convention: Convention
    address_of: Callable[[Any], int]
    results: Sequence[ForeignResult]
    count_threads: Callable[[], int]
    openmp: OpenMp | None

    def at(self, fixed: Mapping[str, int]) -> "Foreign":
        """Returns the same for a program that has numbers in place of these sizes."""
        results = [
            x._replace(strides=tuple(substitute(step, fixed) for step in x.strides))
            for x in self.results
        ]
        return self._replace(results=results)


class Conditions(NamedTuple):
    """What a call must meet, beyond the types and layouts of the program's arguments."""

    constraints: Iterable[Index]
    """Expressions of the sizes that must be at least 0."""
    assigned: Sequence[int]
    """The arguments that must be writeable."""
    test: Callable[[Evaluator], Number]
    """A function of the sizes, whose result must be 1."""


Plan = tuple[Array, list[object]]
"""A `Table`, and all that it points to."""


def _start_workers(frame: int) -> None:
    threads.start_workers()


def refuse_if(code: Assembler, condition: Number) -> None:
    """Ends the plan with NOT_RUN if the condition holds, so that the caller takes copies."""
    code.emit(Opcode.JUMP_UNLESS_LESS, 0, condition, otherwise := Label())
    code.emit(Opcode.RETURN, NOT_RUN)
    code.place(otherwise)


def finish(code: Assembler, result_count: int = 0, foreign: Foreign | None = None) -> Plan:
    """Ends the code, and returns its plan."""
    code.emit(Opcode.RETURN, 0)
    words, constants = code.finish()
    code.kept += words, constants
    openmp = foreign and foreign.openmp
    table: dict[Table, Any] = {
        Table.INTERPRETER: interpreter_address(),
        Table.CODE: words.ctypes.data,
        Table.CONSTANTS: constants.ctypes.data,
        Table.CONSTANT_COUNT: len(constants),
        Table.VARIABLE_COUNT: code.variable_count,
        Table.RESULT_COUNT: result_count,
        Table.SMALLEST_LEASED: recycling.SMALLEST_RECYCLED,
        Table.LEASE: code.address_of(recycling.lease),
        Table.SPARES: blocks.SPARES_ADDRESS,
        Table.MEMORY_ERROR: id(MemoryError),
        Table.NEW_ARRAY: api_function(NEW_FROM_DESCR),
        Table.SET_BASE: api_function(SET_BASE_OBJECT),
        Table.ARRAY_TYPE: id(np.ndarray),
        Table.ADDRESS_OF: code.address_of(foreign.address_of) if foreign else 0,
        Table.THREADS: threads.thread_count(),
        Table.COUNT_THREADS: code.address_of(foreign.count_threads) if foreign else 0,
        Table.MAIN_THREAD: MAIN_THREAD_ADDRESS,
        Table.POOL: threads.POOL_ADDRESS,
        Table.START_WORKERS: code.address_of(_start_workers),
        Table.PARALLEL: openmp.parallel if openmp else 0,
        Table.THREAD_NUMBER: openmp.thread_number if openmp else 0,
        Table.MEMBER: openmp.member if openmp else 0,
        Table.OBSERVERS: ctypes.addressof(observing.COUNT),
    }
    return np.array([table[field] for field in Table], np.int64), code.kept


def plan_for(program: CpuProgram, conditions: Conditions, foreign: Foreign | None = None) -> Plan:
    code, function = Assembler(), program.function
    code.reserve(result_count := len(function.function_type.outputs))
    matcher = Matcher(code, argument_specs(function), foreign.convention if foreign else NUMPY)
    matcher.match_layouts(strides := given_strides(function), conditions.assigned)
    matcher.require([*conditions.constraints, *program.assumptions])
    matcher.require_at_least(conditions.test(matcher.size), 1)
    code.stop_hoisting()
    if program.written_arguments:
        written = set(program.written_arguments)
        refuse_if(code, matcher.test_overlap(dict(enumerate(strides)), written))
    results = foreign.results if foreign else None
    CpuTranslator(program, code, matcher.size, results).translate(matcher.addresses)
    return finish(code, result_count, foreign)


def filter_for(specs: Sequence[Spec], constraints: Iterable[Index]) -> Plan:
    """Returns a plan that does nothing, for arrays of these types in any layout."""
    Matcher(code := Assembler(), specs, NUMPY).require(constraints)
    return finish(code)
