"""Translates a host program's memory and launches to bytecode, for a GPU.

The plan queues kernels itself, and asks its `Call` for the rest. It waits for the device only where
it reads a value back: at a `graph.item`, a `graph.call_host` or a check.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from xdsl.ir import Block, SSAValue

from fusec.dialects import host, loop
from fusec.dialects.function import immediate_arguments
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import substitute
from fusec.dialects.limits import MAX_TENSOR_BYTES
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
)
from fusec.runtime.cuda.call import Call, Residence
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.gemm import Matrix, gemm_of, operands_of, split_batch
from fusec.runtime.translation import Translator, Words


class CudaTranslator(Translator):
    """Translates one program. `call` is the register that holds the `Call`."""

    program: CudaProgram

    def __init__(
        self,
        program: CudaProgram,
        code: Assembler,
        size: Evaluator,
        residence: Residence,
        call: Number,
    ) -> None:
        super().__init__(program, code, size)
        self.residence, self.device, self.call = residence, residence.device, call
        self.by_value = set(immediate_arguments(program.function))
        self.stream: Number = 0
        self.tables: Register | None = None
        """The address of the latest upload of tables, while more may be added to it."""
        self.table_words = 0

    def ask(self, method: Callable[..., object], *numbers: Number, **given: object) -> Register:
        """Calls a method of the `Call`, and returns its result."""
        function = self.code.address_of(partial(method, **given) if given else method)
        return self.code.define(Opcode.CALL_METHOD, function, self.call, *numbers)

    def translate(self, addresses: Sequence[Number]) -> None:
        self.stream = self.ask(self.residence.begin)
        uploaded = {n: self.ask(Call.upload_argument, n) for n in self.residence.uploads}
        if uploaded:
            self.ask(Call.wait)  # A pinned array is read only when its turn comes.
        super().translate([uploaded.get(n, address) for n, address in enumerate(addresses)])

    def _nested(self, block: Block) -> list[Words]:
        self.tables = None
        passed = super()._nested(block)
        self.tables = None
        return passed

    def _allocate(self, nbytes: Number, refusal: int) -> Number:
        self.code.emit(Opcode.GUARD, MAX_TENSOR_BYTES - nbytes, 0, refusal)
        return self.ask(Call.allocate, nbytes)

    def _new_result(self, op: host.Alloc) -> Number:
        code, spec = self.code, spec_of(op.result)
        nbytes, too_large = self.size(spec.nbytes), self._too_large(op, spec.nbytes)
        code.emit(Opcode.GUARD, MAX_TENSOR_BYTES - nbytes, 0, too_large)
        axes = map(self.size, (*spec.shape, *op.strides))
        address = self.ask(Call.new_result, self.results[op.result], *axes, dtype=spec.dtype.numpy)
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
        if nbytes != 0:
            self.ask(Call.clear, address, nbytes)

    def _constant(self, op: Data) -> Number:
        return self.program.address_of(op, self.device)

    def _on_host(self, tensor: SSAValue) -> Number:
        if tensor in self.by_value:
            return self.ask(Call.spill, self._word(tensor), key=tensor)
        nbytes = self.size(spec_of(tensor).nbytes)
        return self.ask(Call.download, self._word(tensor), nbytes, key=tensor)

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
            self.tables, self.table_words = self.ask(Call.upload_tables, *words), 0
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
            self.ask(Call.multiply, *numbers, dtype=gemm.dtype)
        self.code.place(done)
