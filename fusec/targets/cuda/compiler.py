"""Compiles a kernel's Python source with numba, to PTX and on to machine code. It needs no GPU."""

import marshal
import re
from functools import cache
from typing import Any

from llvmlite import ir

from fusec._private.numba_cuda import compile_kernel, supported_capabilities
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.targets import cache as disk
from fusec.targets.cuda import toolkit
from fusec.targets.cuda.description import FIRST_WITH_CLUSTERS
from fusec.targets.cuda.intrinsics import emit_primitive
from fusec.targets.cuda.schedule.block_shape import MOST_THREADS, WIDEST_ACCESS
from fusec.targets.python.intrinsics import Emit, as_intrinsic
from fusec.targets.python.primitives import Primitive
from fusec.targets.python.source import Source, python_function, type_name

Capability = tuple[int, int]
MOST_SPILT_BYTES = 64
_SHARED_MEMORY = 3


def _numba_type(dtype: DType) -> Any:
    return getattr(toolkit.numba_cuda().types, type_name(dtype))


def _intrinsic(name: str, result: Any, emit: Emit) -> Any:
    types, extending = toolkit.numba_cuda().types, toolkit.load("numba.cuda.extending")
    return as_intrinsic(types, extending, name, result, emit)


def _python_function(source: Source) -> Any:
    return python_function(source, _primitive, _math_function, {"cuda": toolkit.numba_cuda()})


@cache
def _primitive(primitive: Primitive) -> Any:
    types, result = toolkit.numba_cuda().types, _numba_type(primitive.dtype)
    if primitive.kind in ("store", "atomic_add", "meet", "meet_locals", "meet_all"):
        result = types.void
    elif primitive.kind == "in_block":
        result = types.CPointer(result)
    elif primitive.lanes > 1:
        result = types.UniTuple(result, primitive.lanes)

    def emit(context: Any, builder: Any, given: Any, operands: list[Any]) -> Any:
        if primitive.kind in ("in_block", "load_shared"):
            operands[0] = context.make_array(given[0])(context, builder, operands[0]).data
        results = emit_primitive(builder, primitive, operands) or [context.get_dummy_value()]
        return results[0] if len(results) == 1 else context.make_tuple(builder, result, results)

    return _intrinsic(primitive.name, result, emit)


@cache
def _math_function(source: Source) -> Any:
    """Returns a math function that is compiled once. `cuda.jit` would ask for a driver."""
    assert source.result is not None
    result = _numba_type(source.result)
    function = _python_function(source)

    def emit(context: Any, builder: Any, types: Any, operands: list[Any]) -> Any:
        return context.compile_internal(builder, function, result(*types), operands)

    return _intrinsic(source.name, result, emit)


def _keep_loops_rolled(function: ir.Function) -> None:
    """Disables unrolling. The loops are unrolled enough, and NVVM would divide to count trips."""
    module, seen = function.module, set()
    disable = module.add_metadata(["llvm.loop.unroll.disable"])
    for block in function.blocks:
        seen.add(block.name)
        if any(isinstance(to, ir.Block) and to.name in seen for to in block.terminator.operands):
            # A loop's node must refer to itself.
            node = ir.MDValue(module, [], name=str(len(module.metadata)))
            node.operands = (node, disable)
            block.terminator.set_metadata("llvm.loop", node)


def to_llvm(source: Source, threads: int, capability: Capability) -> Any:
    """Returns numba's code library for the kernel and its math functions."""
    if toolkit.is_simulated():
        raise FusecError("numba's simulator makes no PTX; unset NUMBA_ENABLE_CUDASIM")
    toolkit.numba_cuda()
    known = supported_capabilities()
    if capability not in known:
        listed = ", ".join(f"{major}.{minor}" for major, minor in known)
        raise FusecError(
            f"compute capability {capability[0]}.{capability[1]} is not one of {listed}"
        )
    if source.cluster > 1 and capability < FIRST_WITH_CLUSTERS:
        raise FusecError("the kernel needs clusters of blocks; lower it with processor=a100")
    function = _python_function(source)
    signature = tuple(map(_numba_type, source.parameters))
    library, entry = compile_kernel(function, signature, capability, threads)
    for each in (each for module in library.modules for each in module.functions if each.blocks):
        if each.name == entry:
            _keep_loops_rolled(each)
        else:
            each.attributes.add("alwaysinline")
    # The source cannot ask for this alignment, since the simulator would refuse it.
    for variable in (each for module in library.modules for each in module.global_values):
        if getattr(variable, "addrspace", None) == _SHARED_MEMORY:
            variable.align = WIDEST_ACCESS
    return library


def to_ptx(source: Source, threads: int, capability: Capability) -> str:
    ptx = str(to_llvm(source, threads, capability).get_asm_str(capability))
    # A kernel that states its cluster is launched like any other.
    return _directed(ptx, f".reqnctapercluster {source.cluster}") if source.cluster > 1 else ptx


def _directed(ptx: str, directive: str) -> str:
    return ptx.replace("\n.maxntid", f"\n{directive}\n.maxntid")


def entry_name(ptx: str) -> str:
    found = re.search(r"\.entry (\w+)", ptx)
    assert found is not None
    return found[1]


def _not_assembled(log: str, release: tuple[int, int]) -> FusecError:
    number = f"{release[0]}.{release[1]}"
    if "Unsupported .version" not in log:
        return FusecError(f"nvJitLink {number} could not assemble a kernel: {log}")
    return FusecError(
        f"NVVM is newer than nvJitLink {number}, which cannot assemble its code; "
        f"run: pip install 'nvidia-nvvm=={number}.*'"
    )


def assemble(ptx: str, capability: Capability) -> tuple[bytes, str]:
    """Returns the machine code, and the assembler's log of the registers and memory that it uses.

    A driver would assemble PTX too, but refuses that of a compiler newer than itself.
    """
    link = toolkit.load("cuda.bindings.nvjitlink")
    options = [f"-arch=sm_{capability[0]}{capability[1]}", "-Xptxas=-v", "-no-cache"]
    handle, text = link.create(len(options), options), ptx.encode()
    try:
        link.add_data(handle, link.InputType.PTX, text, len(text), "kernel.ptx")
        link.complete(handle)
        cubin = bytearray(link.get_linked_cubin_size(handle))
        link.get_linked_cubin(handle, cubin)
        log = bytearray(link.get_info_log_size(handle))
        link.get_info_log(handle, log)
    except link.nvJitLinkError:
        log = bytearray(link.get_error_log_size(handle))
        link.get_error_log(handle, log)
        raise _not_assembled(log.decode().strip("\0\n"), link.version()) from None
    finally:
        link.destroy(handle)
    return bytes(cubin), log.decode()


def _with_two_blocks(ptx: str, capability: Capability) -> bytes | None:
    """Returns code of which a multiprocessor holds two blocks, or None if that spills too much.

    Then one block can wait for memory while the other waits at a barrier.
    """
    image, log = assemble(_directed(ptx, ".minnctapersm 2"), capability)
    spilt = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return image if spilt <= MOST_SPILT_BYTES else None


def machine_code(source: Source, threads: int, capability: Capability) -> tuple[bytes, str]:
    """Returns the kernel's machine code and entry name, from the kernel cache if they are there."""
    key = disk.key_of(toolkit.versions(), capability, threads, str(source))
    if (stored := disk.read(key)) is None:
        ptx = to_ptx(source, threads, capability)
        image = _with_two_blocks(ptx, capability) if threads == MOST_THREADS else None
        stored = marshal.dumps((image or assemble(ptx, capability)[0], entry_name(ptx)))
        disk.write(key, stored)
    return marshal.loads(stored)  # type: ignore[no-any-return]
