"""Translates a host program's memory and launches to bytecode, for a GPU.

The plan queues kernels itself, and asks its `Call` for the rest. It waits for the device only where
it reads a value back: at a `graph.item`, a `graph.call_host` or a check.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import host, loop
from fusec.dialects.function import immediate_arguments
from fusec.dialects.graph import control
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import substitute
from fusec.dialects.limits import MAX_TENSOR_BYTES
from fusec.dialects.ports import caller_strides
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import size_arguments
from fusec.runtime.bytecode import (
    WORD_BYTES,
    Assembler,
    Evaluator,
    Label,
    Number,
    Opcode,
    Register,
    equal,
)
from fusec.runtime.cuda.call import Call, Residence
from fusec.runtime.cuda.observing import GpuSites
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.gemm import Matrix, gemm_of, operands_of, split_batch
from fusec.runtime.translation import Translator, Words


class CudaTranslator(Translator):
    """Translates one program. `call` is the register that holds the `Call`."""

    program: CudaProgram
    sites: GpuSites

    def __init__(
        self,
        program: CudaProgram,
        code: Assembler,
        size: Evaluator,
        residence: Residence,
        call: Number,
    ) -> None:
        super().__init__(program, code, size, GpuSites(size.names, residence.device))
        self.residence, self.device, self.call = residence, residence.device, call
        self.by_value = set(immediate_arguments(program.function))
        self.stream: Number = 0
        self.tables: Register | None = None
        """The address of the latest upload of tables, while more may be added to it."""
        self.table_words = 0

    def ask(
        self, method: Callable[..., object], *numbers: Number, given: Sequence[object] = ()
    ) -> Register:
        """Calls a method of the `Call` on some objects and then numbers, and returns its result."""
        return self._call_python(method, [self.call, *map(self.code.address_of, given)], numbers)

    def _call_python(
        self, function: Callable[..., object], objects: Sequence[Number], numbers: Sequence[Number]
    ) -> Register:
        callee = self.code.address_of(function)
        return self.code.define(Opcode.CALL_METHOD, callee, len(objects), *objects, *numbers)

    @contextmanager
    def _when(self, condition: Number) -> Iterator[None]:
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, condition, done := Label())
        yield
        self.code.place(done)

    def translate(self, addresses: Sequence[Number]) -> None:
        residence = self.residence
        self._begin()
        uploaded = {n: self.ask(Call.upload_argument, n) for n in residence.uploads}
        if uploaded:
            self.ask(Call.wait)  # A pinned array is read only when its turn comes.
        super().translate([uploaded.get(n, address) for n, address in enumerate(addresses)])
        if residence.leader is None:
            self.ask(Call.download_results)
        for position in residence.written.intersection(residence.uploads):
            self.ask(Call.download_argument, position)

    def _begin(self) -> None:
        """Emits what comes before any work. A capture is refused here, while it is intact."""
        residence, ops = self.residence, [*self.program.function.walk()]
        self.stream = self.sites.stream = self.ask(Call.begin, given=[residence])
        obstacle = self._obstacle_to_capture(ops)
        waits = obstacle or any(isinstance(op, host.Check) for op in ops)
        with self._when(1 if waits or residence.followers else self._is_in_other_context()):
            self.ask(Call.enter)
        if obstacle:
            self.ask(Call.refuse_capture, given=obstacle)
        elif any(isinstance(op, Data) for op in ops):
            self.ask(Call.keep_if_captured, given=[self.program])
        if residence.followers:
            self.ask(Call.follow_streams)
        # Writes are noted before the work, since a call that fails may write too.
        for library_and_positions in residence.written_by_library.items():
            self.ask(Call.note_written, given=library_and_positions)

    def _obstacle_to_capture(self, ops: Sequence[Operation]) -> tuple[str, Operation] | None:
        """Returns why the host has to wait for the device, and where, unless it is for a check."""
        if self.residence.uploads or self.residence.leader is None:
            return "it copies NumPy arrays; move them to the GPU first", self.program.function
        for op in ops:
            if isinstance(op, control.CallHost):
                return "it calls Python, which a replay would not", op
            if isinstance(op, control.Item) and op.operands[0] not in self.by_value:
                return "a loop, a branch or a size depends on data", op
        return None

    def _is_in_other_context(self) -> Number:
        code, device = self.code, self.device
        if not device.context_reader:
            return 0
        at = code.define(Opcode.LOCATE, code.define(Opcode.MOVE, 0))
        code.define(Opcode.CALL_DRIVER, False, device.context_reader, at, 0, 0, 0)
        return 1 - equal(code.define(Opcode.LOAD_WORD, at), device.context)

    def _op(self, op: Operation) -> Sequence[Words] | None:
        if isinstance(op, host.Check) and op.operands[0] not in self.by_value:
            self.ask(Call.check, self._word(op.operands[0]), given=[op])
            return None
        return super()._op(op)

    def _nested(self, block: Block) -> list[Words]:
        self.tables = None
        passed = super()._nested(block)
        self.tables = None
        return passed

    def _allocate(self, nbytes: Number, refusal: int) -> Number:
        self.code.emit(Opcode.GUARD, MAX_TENSOR_BYTES - nbytes, 0, refusal)
        return self.ask(Call.allocate, nbytes)

    def _new_result(self, op: host.Alloc) -> Number:
        code, spec = self.code, self.result_specs[self.results[op.result]]
        nbytes, too_large = self.size(spec.nbytes), self._too_large(op, spec.nbytes)
        code.emit(Opcode.GUARD, MAX_TENSOR_BYTES - nbytes, 0, too_large)
        axes = map(self.size, (*spec.shape, *caller_strides(spec, op.strides)))
        new = Call.new_host_result if self.residence.leader is None else Call.new_result
        address = self.ask(new, self.results[op.result], spec.rank, *axes, given=[spec.dtype])
        if self._may_be_empty(op):
            # Kernels get other memory for a result that is empty, since they may read from it.
            code.emit(Opcode.JUMP_UNLESS_LESS, nbytes, 1, done := Label())
            spare = self._allocate(self.size(op.capacity), self._too_large(op, op.capacity))
            code.emit(Opcode.MOVE, code.variable(address.number), spare)
            address = code.variable(address.number)
            code.place(done)
        return address

    def _new_mark(self) -> Number:
        return self.ask(Call.mark)

    def _collect(self, kept: Iterable[Number]) -> None:
        self.ask(Call.collect, self.mark, *kept)

    def _clear(self, address: Number, nbytes: Number) -> None:
        if nbytes == 0:
            return
        if not (clearer := self.device.clearer):
            self._call_python(self.device.clear, (), (address, nbytes, self.stream))
            return
        arguments = address, 0, nbytes, self.stream
        with self._when(status := self.code.define(Opcode.CALL_DRIVER, True, clearer, *arguments)):
            self._call_python(self.device.raise_launch_error, (), [status])

    def _constant(self, op: Data) -> Number:
        return self.program.address_of(op, self.device)

    def _on_host(self, tensor: SSAValue) -> Number:
        if tensor in self.by_value:
            return self.ask(Call.spill, self._word(tensor), given=[tensor])
        nbytes = self.size(spec_of(tensor).nbytes)
        return self.ask(Call.download, self._word(tensor), nbytes, given=[tensor])

    def _copy_from_host(self, address: Number, source: Number, nbytes: Number) -> None:
        self.ask(Call.upload, address, source, nbytes)

    def _launch(self, op: host.Launch) -> None:
        groups: dict[object, list[host.Call]] = defaultdict(list)
        for call in op.calls:
            groups[call.kernel if self.program.lowered[call.kernel].tabled else call].append(call)
        for calls in groups.values():
            self._queue(self.program.lowered[calls[0].kernel], calls)

    def _queue(self, kernel: loop.Kernel, calls: Sequence[host.Call]) -> None:
        blocks: Number = 0
        words: list[Number] = []
        for call in calls:
            words += [blocks] if kernel.tabled else []
            words += map(self._word, call.operands)
            words += (self._checked(call, self.size(size)) for size in call.sizes)
            blocks += self.size(substitute(kernel.grid[0][1], size_arguments(kernel, call)))
        if self._checked(calls[0], blocks) == 0:
            return
        assert kernel.threads is not None
        launcher = self.device.launcher, self.code.address_of(self.device.raise_launch_error)
        shape = self.program.load(kernel, self.device), blocks, kernel.threads
        parameters = [self._table(words), len(calls)] if kernel.tabled else words
        self.code.emit(Opcode.LAUNCH_ON_GPU, *launcher, *shape, self.stream, *parameters)

    def _table(self, words: Sequence[Number]) -> Number:
        """Returns the address of a table. It shares the last one's upload, if it can."""
        if self.tables is None or not self.code.extend(self.tables, words):
            upload = self.code.address_of(Call.upload_tables)
            self.tables = self.code.define(Opcode.CALL_ON_WORDS, upload, self.call, *words)
            self.table_words = 0
        self.table_words += len(words)
        return self.tables + (self.table_words - len(words)) * WORD_BYTES

    @contextmanager
    def _count(self, extent: Number) -> Iterator[Number]:
        """Emits a loop of at least one step, and yields its counter."""
        code, body, done = self.code, Label(), Label()
        counter = code.variable(code.define(Opcode.MOVE, 0).number)
        code.place(body)
        yield counter
        code.emit(Opcode.STEP, counter, 1, extent, done)
        code.emit(Opcode.REPEAT, body)
        code.place(done)

    def _multiply(self, op: host.Gemm) -> None:
        gemm, done = gemm_of(op, self.size), Label()
        for size in op.sizes:
            if not isinstance(size, int) or size == 0:
                self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, self.size(size), done)
        (batch, others), itemsize = split_batch(gemm), gemm.dtype.numpy.itemsize
        addresses = [self._word(x) + at for x, at in operands_of(op, self.size)]
        forms = gemm.first, gemm.second, Matrix(0, gemm.result_leading)
        with ExitStack() as loops:
            for axis in others:
                offset = loops.enter_context(self._count(axis.extent)) * itemsize
                addresses = [at + offset * x for at, x in zip(addresses, axis.steps, strict=True)]
            numbers = [batch.extent, gemm.rows.extent, gemm.columns.extent, gemm.depth]
            for address, form, step in zip(addresses, forms, batch.steps, strict=True):
                numbers += address, *form, step
            self.ask(Call.multiply, *numbers, given=[gemm.dtype])
        self.code.place(done)
