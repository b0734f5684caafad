"""Loads machine code into this process, unless running it would end the process."""

import struct
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from llvmlite import binding

from fusec.dialects.errors import FusecError
from fusec.targets.cpu import description

if TYPE_CHECKING:
    from fusec._private.numba import Linker

_LINKER_SYMBOLS = {"", "_GLOBAL_OFFSET_TABLE_", ".TOC."}
_MACH_O_SYMBOL_TABLE = 2


def _elf_symbols(code: bytes) -> tuple[Iterable[tuple[int, int]], bytes]:
    file = binding.ObjectFileRef.from_data(code)
    tables = {x.name(): x.data() for x in file.sections() if (x.name() or b"").endswith(b"tab")}
    return struct.iter_unpack("=IxxH16x", tables[b".symtab"]), tables[b".strtab"]


def _mach_o_symbols(code: bytes) -> tuple[Iterable[tuple[int, int]], bytes]:
    at = 32
    while (command := struct.unpack_from("=II", code, at))[0] != _MACH_O_SYMBOL_TABLE:
        at += command[1]
    start, count, names = struct.unpack_from("=8xIII", code, at)
    symbols = struct.iter_unpack("=IxB10x", code[start : start + 16 * count])
    return [(name + 1, section) for name, section in symbols], code[names:]  # Names start with _.


def external_symbols(code: bytes) -> list[str]:
    """Returns the names that an object file uses and does not define.

    Each of its symbols is the place of a name, and a section, which is 0 if it is undefined.
    """
    symbols, names = (_elf_symbols if code.startswith(b"\x7fELF") else _mach_o_symbols)(code)
    used = (names[at : names.index(0, at)].decode() for at, section in symbols if not section)
    return [name for name in used if name not in _LINKER_SYMBOLS]


def _check_runnable(code: bytes) -> None:
    """Refuses code that would end the process. LLVM would put a missing function at address 0."""
    if lacking := ", ".join(description.features_beyond_host()):
        settings = "NUMBA_CPU_NAME and NUMBA_CPU_FEATURES"
        raise FusecError(f"{settings} ask for {lacking}, which this processor lacks")
    missing = [each for each in external_symbols(code) if not binding.address_of_symbol(each)]
    if missing:
        cause = f"the machine code for {description.processor()[0]} calls {', '.join(missing)}"
        raise FusecError(f"{cause}, which no library in this process defines, so it cannot be run")


@cache
def _numba_linker() -> "Linker":
    from fusec._private.numba import Linker

    return Linker()


def link(symbol: str, code: bytes) -> int:
    """Has numba link code that it has just compiled, and returns the symbol's address."""
    linker = _numba_linker()  # Making an engine shows LLVM the symbols of the process.
    _check_runnable(code)
    return int(linker.link(symbol, code))


@cache
def _loader() -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return binding.create_mcjit_compiler(
        binding.parse_assembly(""), target.create_target_machine(jit=True)
    )


def load(symbol: str, code: bytes) -> int:
    """Loads code from the disk cache, and returns the symbol's address.

    Importing numba would take several times as long as all the rest of a warm first call.
    """
    loader = _loader()
    _check_runnable(code)
    loader.add_object_file(binding.ObjectFileRef.from_data(code))
    loader.finalize_object()
    return int(loader.get_function_address(symbol))
