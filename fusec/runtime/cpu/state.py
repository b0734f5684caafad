"""The records that a native call works on, and its dealings with the GIL.

A call starts with the GIL, releases it once it has done some work, and takes it back whenever it
needs Python. Nothing counts on the GIL to keep other threads out, since a free-threaded Python has
none: all that a call changes is its own, but for one record that has a lock, and the spare blocks,
which it exchanges atomically.
"""

from enum import IntEnum, auto

from fusec.runtime.cpu.ir_builder import Code, Fields, Word, subroutine
from fusec.runtime.cpu.signals import Watch, emit_start
from fusec.runtime.cpu.threads import LINE_WORDS

WORK_TO_RELEASE_GIL = 300_000
WORK_TO_WATCH = 10_000_000
"""The work after which a call polls for signals. A shorter call is over too soon to need it."""
MISMATCH = 2
"""The status of a plan that does not suit the arguments. `signals.py` has the others."""


class Argument(Fields):
    """The description of an argument that plans read, whatever kind of object it is."""

    DATA = auto()
    TYPE = auto()
    """A word that stands for its element type, and for any library and device."""
    RANK = auto()
    SHAPE = auto()
    STRIDES = auto()
    FLAGS = auto()
    NUMBER = auto()
    """The value of a Python int or bool, which DATA then points to."""


class Table(Fields):
    """The record of a plan. It holds the per-process addresses, which cached code cannot."""

    INTERPRETER = auto()
    CODE = auto()
    CONSTANTS = auto()
    CONSTANT_COUNT = auto()
    VARIABLE_COUNT = auto()
    RESULT_COUNT = auto()
    """The number of results. The first registers hold them, as Python objects."""
    SMALLEST_LEASED = auto()
    """The number of bytes from which memory is asked of Python."""
    LEASE = auto()
    SPARES = auto()
    """The address of the words that hold blocks from one call to the next."""
    MEMORY_ERROR = auto()
    NEW_ARRAY = auto()
    SET_BASE = auto()
    ARRAY_TYPE = auto()
    ADDRESS_OF = auto()
    """A Python function that gives a result's address, or 0 if results are NumPy's arrays."""
    THREADS = auto()
    COUNT_THREADS = auto()
    """A Python function that gives the number of threads in place of THREADS, or 0."""
    MAIN_THREAD = auto()
    """The address of the identifier of the one thread that can handle signals."""
    POOL = auto()
    START_WORKERS = auto()
    PARALLEL = auto()
    """OpenMP's function that starts a team, or 0 if fusec's own pool is used."""
    THREAD_NUMBER = auto()
    MEMBER = auto()
    OBSERVERS = auto()
    """The address of the number of observers."""


class State(IntEnum):
    """The record of a call. It starts with its `Job`, so the address of either serves for both."""

    WATCH = LINE_WORDS
    TABLE = WATCH + len(Watch)
    THREADS = auto()
    WORK = auto()
    """The work that has been launched so far."""
    NEXT_POLL = auto()
    """The work after which a loop next looks at the clock."""
    HAS_WRITTEN = auto()
    HAS_SHARED = auto()
    """Whether a launch has run on several threads."""
    USED_BLOCKS = auto()
    IDLE_BLOCKS = auto()
    SCRATCH_BLOCK = auto()
    HELD = auto()
    """The result of the latest CALL_PYTHON, which is kept alive."""
    OBSERVED_AT = auto()
    """The time at which the latest OBSERVE ended, or 0 if the call is not observed."""
    DEFERRED_ERROR = auto()
    """The type of an error from an observer, which waits until the call ends."""
    DEFERRED_VALUE = auto()
    DEFERRED_TRACEBACK = auto()
    END = auto()


@subroutine
def take_gil(code: Code, state: Word) -> None:
    watch = state.at(State.WATCH)
    with code.when(watch[Watch.THREAD_STATE]):
        code.call("PyEval_RestoreThread", watch[Watch.THREAD_STATE])
        watch[Watch.THREAD_STATE] = 0


@subroutine
def call_python(code: Code, state: Word, function: Word, integer: Word) -> Word:
    """Returns a new reference to `function(integer)`, or 0 if that raises. It keeps the GIL."""
    take_gil(code, state)
    argument = code.call("PyLong_FromLongLong", integer)
    with code.when(argument.equals(0)):
        code.return_(0)
    result = code.call("PyObject_CallOneArg", function, argument)
    code.call("Py_DecRef", argument)
    return result


@subroutine
def integer_in(code: Code, result: Word) -> Word:
    """Takes over a reference to a Python int, and returns its value, or -1 after an error."""
    with code.when(result.equals(0)):
        code.return_(-1)
    value = code.call("PyLong_AsLongLong", result)
    code.call("Py_DecRef", result)
    return value


@subroutine
def count_work(code: Code, state: Word, work: Word) -> None:
    """Releases the GIL, and then starts to look for signals, as the call's work adds up."""
    watch = state.at(State.WATCH)
    state[State.WORK] = total = state[State.WORK] + work.at_most(WORK_TO_WATCH)
    with code.when((total > WORK_TO_RELEASE_GIL - 1) & watch[Watch.THREAD_STATE].equals(0)):
        watch[Watch.THREAD_STATE] = code.call("PyEval_SaveThread")
    with code.when((total > WORK_TO_WATCH - 1) & watch[Watch.DEADLINE].equals(0)):
        main_thread = state[State.TABLE][Table.MAIN_THREAD][0]
        with code.when(code.call("PyThread_get_thread_ident").equals(main_thread)):
            emit_start(code, watch)


class Instruction:
    """The instruction at an address. Indexing reaches the register that an operand names."""

    def __init__(self, address: Word, frame: Word, first: int = 2) -> None:
        self.address, self.frame = address, frame
        self.operands = address.at(first)

    @property
    def operand_count(self) -> Word:
        return self.address[1] - 2

    def __getitem__(self, position: Word | int) -> Word:
        return self.frame[self.operands[position]]

    def __setitem__(self, position: Word | int, value: Word | int) -> None:
        self.frame[self.operands[position]] = value

    def target(self, position: int) -> Word:
        """Returns the address of the instruction that a label names."""
        return self.address.at(self.operands[position])
