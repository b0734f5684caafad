"""Loads machine code into this process, unless running it would end the process."""

import struct
from functools import cache

from llvmlite import binding

from fusec.dialects.errors import FusecError
from fusec.lowering.cpu import machine

_ELF_SYMBOL = struct.Struct("=IxxH16x")
"""The place of a symbol's name, and its section, which is 0 if it is defined elsewhere."""


@cache
def _engine() -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return binding.create_mcjit_compiler(
        binding.parse_assembly(""), target.create_target_machine(jit=True)
    )


def external_symbols(code: bytes) -> list[str]:
    """The names that an ELF object uses and does not define."""
    with binding.ObjectFileRef.from_data(code) as file:
        tables = {
            x.name(): x.data() for x in file.sections() if x.name() in (b".symtab", b".strtab")
        }
    names = tables[b".strtab"]
    return [
        names[start : names.index(0, start)].decode()
        for start, section in _ELF_SYMBOL.iter_unpack(tables[b".symtab"])
        if start and not section
    ]


def link(symbol: str, code: bytes) -> int:
    """The address of the symbol. LLVM's linker would put any function that it cannot find at 0."""
    engine, (name, _) = _engine(), machine.processor()
    if lacking := ", ".join(machine.features_beyond_host()):
        settings = "NUMBA_CPU_NAME and NUMBA_CPU_FEATURES"
        raise FusecError(f"{settings} ask for {lacking}, which this processor lacks")
    missing = [each for each in external_symbols(code) if not binding.address_of_symbol(each)]
    if missing:
        cause = f"the machine code for {name} calls {', '.join(missing)}"
        raise FusecError(f"{cause}, which no library in this process defines, so it cannot be run")
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
