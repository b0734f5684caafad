"""Makes a plan for a GPU: the bytecode that queues a program at any size."""

from collections.abc import Callable, Iterable, Sequence

from fusec.dialects.dtypes import I64
from fusec.dialects.function import immediate_arguments
from fusec.dialects.index import Index
from fusec.dialects.ports import argument_specs, given_strides
from fusec.dialects.tensors import Spec
from fusec.runtime.bytecode import Assembler, Label, Number, Opcode
from fusec.runtime.cpu.plan import Plan, finish, refuse_if
from fusec.runtime.cuda.arrays import Layout
from fusec.runtime.cuda.call import Call, Residence
from fusec.runtime.cuda.program import CudaProgram
from fusec.runtime.cuda.translation import CudaTranslator
from fusec.runtime.matching import Convention, Matcher


def plan_for(
    program: CudaProgram,
    layouts: Sequence[Layout],
    ordinal: int,
    assigned: Sequence[int],
    constraints: Iterable[Index],
    test: Callable[[Sequence[Number]], Number],
) -> Plan:
    """Returns a plan for arguments like these, at any sizes that meet the constraints.

    `test` is a function of the arguments' addresses, whose result must be 1.
    """
    code, function, written = Assembler(), program.function, set(program.written_arguments)
    specs, kinds = argument_specs(function), [*(x.kind for x in layouts), id(Call)]
    convention = Convention(lambda position, _: kinds[position], counts_bytes=False)
    matcher = Matcher(code, [*specs, Spec((), I64)], convention)
    strides = given_strides(function)
    matcher.match_layouts([*strides, ()], set(assigned))
    matcher.require([*constraints, *program.assumptions])
    *addresses, call = matcher.addresses
    matcher.require_at_least(test(addresses), 1)
    code.stop_hoisting()

    by_value = {argument.index for argument in immediate_arguments(function)}
    residence = Residence(layouts, ordinal, by_value, written, len(function.function_type.outputs))
    translator = CudaTranslator(program, code, matcher.size, residence, call)
    if written:
        # Arrays whose spans meet may still share no element, which only Python can tell.
        in_memory = {n: each for n, each in enumerate(strides) if n not in by_value}
        meets = 1 if residence.uploads else matcher.test_overlap(in_memory, written)
        code.emit(Opcode.JUMP_UNLESS_LESS, 0, meets, disjoint := Label())
        refuse_if(code, translator.ask(Call.overlaps, given=[written]))
        code.place(disjoint)
    with residence.device:
        translator.translate(addresses)
    code.kept.append(program)  # It owns the constants' memory.
    return finish(code)
