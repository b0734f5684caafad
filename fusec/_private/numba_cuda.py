"""What fusec needs of numba-cuda's compiler and simulator, neither of which is public.

Each function imports what it needs, since the compiler is missing where the simulator stands in.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from threading import Thread, current_thread
from typing import Any


def supported_capabilities() -> Sequence[tuple[int, int]]:
    return tuple(import_module("numba.cuda.cudadrv.nvrtc").get_supported_ccs())


def _find_block_locals(lower: Any) -> None:
    """Finds the variables that are assigned once, and read only in that block, in linear time.

    numba's own search reads a block once for each variable, and kernels have long blocks.
    """
    numba, blocks = import_module("numba.cuda.lowering"), lower.func_ir.blocks
    assignments = (each for b in blocks.values() for each in b.find_insts(numba.ir.assign_types))
    counts = Counter(each.target.name for each in assignments)
    shared = set(numba.must_use_alloca(blocks)).union(
        *numba.compute_use_defs(blocks).usemap.values()
    )
    lower._singly_assigned_vars = {name for name, count in counts.items() if count == 1} - shared
    lower._blk_local_varmap = {}


def compile_kernel(
    function: Callable[..., Any],
    signature: tuple[Any, ...],
    capability: tuple[int, int],
    threads: int,
) -> tuple[Any, str]:
    """Returns numba's code library for a kernel, and the name of the kernel's LLVM function.

    The public `compile_ptx` cannot stop NVVM from contracting a*b + c, which changes results.
    """
    compiler, lower = (
        import_module("numba.cuda.compiler"),
        import_module("numba.cuda.lowering").Lower,
    )
    with compiler.global_compiler_lock:
        own, lower._find_singly_assigned_variable = (
            lower._find_singly_assigned_variable,
            _find_block_locals,
        )
        try:
            library, _ = compiler._compile_pyfunc_with_fixup(
                function, signature, device=False, abi="numba", cc=capability, launch_bounds=threads
            )
        finally:
            lower._find_singly_assigned_variable = own
    # A new dict, since the old one is part of the keys of numba's typing caches.
    library._nvvm_options = library._nvvm_options | {"fma": False}
    return library, library._entry_name


def simulated(function: Callable[..., Any], is_device_function: bool) -> Any:
    """Returns the function as a kernel, or a device function, of numba's simulator."""
    return import_module("numba.cuda.simulator.kernel").FakeCUDAKernel(function, is_device_function)


def simulated_thread_number() -> int:
    """Returns the place in its block of the simulated thread that calls it."""
    return int(current_thread().thread_id)  # type: ignore[attr-defined]


def place_in_cluster(threads: int, cluster: int) -> None:
    """Renumbers the calling thread, whose simulated block stands for a cluster of smaller ones."""
    thread: Any = current_thread()
    rank, thread.threadIdx.x = divmod(thread.thread_id, threads)
    thread.blockIdx.x = thread.blockIdx.x * cluster + rank


def simulated_barrier() -> None:
    """Waits for the other threads of the simulated block."""
    current_thread().syncthreads()  # type: ignore[attr-defined]


def extend_simulator(shuffle: Callable[..., Any], is_alive: Callable[[Thread], bool]) -> None:
    """Gives the simulator `cuda.shfl_sync`, and replaces the test with which it polls threads."""
    import_module("numba.cuda.simulator.kernelapi").FakeCUDAModule.shfl_sync = shuffle
    import_module("numba.cuda.simulator.kernel").BlockThread.is_alive = is_alive
