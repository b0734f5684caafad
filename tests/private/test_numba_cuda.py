"""numba-cuda's internals are as `fusec._private.numba_cuda` takes them to be."""

import numpy as np
import pytest

from fusec._private import numba_cuda
from fusec.targets.cuda import toolkit


def test_a_kernel_is_compiled_with_the_quick_search_and_without_contraction(monkeypatch):
    if toolkit.is_simulated():
        pytest.skip("the simulator has no compiler")
    cuda, searches, own = toolkit.numba_cuda(), [], numba_cuda._find_block_locals

    def search(lower):
        stock(lower)
        expected = lower._singly_assigned_vars, lower._blk_local_varmap
        own(lower)
        searches.append((lower._singly_assigned_vars, lower._blk_local_varmap) == expected)

    def kernel(x):
        x[0] = x[1] * x[2] + x[3]

    stock = toolkit.load("numba.cuda.lowering").Lower._find_singly_assigned_variable
    monkeypatch.setattr(numba_cuda, "_find_block_locals", search)
    assert (9, 0) in numba_cuda.supported_capabilities()
    pointer = cuda.types.CPointer(cuda.types.float32)
    library, entry = numba_cuda.compile_kernel(kernel, (pointer,), (9, 0), 64)
    ptx = library.get_asm_str((9, 0))
    assert searches and all(searches)
    assert f".entry {entry}" in ptx and ".maxntid 64" in ptx
    assert "mul.rn.f32" in ptx and "fma" not in ptx


def test_the_simulator_numbers_its_threads_and_takes_extensions(monkeypatch):
    toolkit.numba_cuda()
    module = toolkit.load("numba.cuda.simulator.kernelapi").FakeCUDAModule
    thread = toolkit.load("numba.cuda.simulator.kernel").BlockThread
    is_alive, polled, numbers = thread.is_alive, [], np.zeros(4, int)
    monkeypatch.setattr(thread, "is_alive", is_alive)
    monkeypatch.setattr(module, "shfl_sync", None, raising=False)
    numba_cuda.extend_simulator(staticmethod(abs), lambda x: polled.append(x) or is_alive(x))
    source = "def kernel(): numbers[cuda.threadIdx.x] = cuda.shfl_sync(-number())"
    names = {"cuda": toolkit.numba_cuda(), "number": numba_cuda.simulated_thread_number}
    exec(source, scope := names | {"numbers": numbers})
    numba_cuda.simulated(scope["kernel"], False)[1, 4]()
    assert list(numbers) == [0, 1, 2, 3] and polled


def test_a_simulated_block_can_stand_for_a_cluster():
    seen, total = np.zeros((4, 2), int), np.zeros((4, 2), int)
    source = """def kernel():
        private.place_in_cluster(2, 2)
        block, thread = cuda.blockIdx.x, cuda.threadIdx.x
        seen[block, thread] = 1 + 2 * block + thread
        private.simulated_barrier()
        total[block, thread] = seen[block // 2 * 2 :][:2].sum()"""
    scope = {"cuda": toolkit.numba_cuda(), "private": numba_cuda, "seen": seen, "total": total}
    exec(source, scope)
    numba_cuda.simulated(scope["kernel"], False)[2, 4]()
    assert list(total.flat) == [10] * 4 + [26] * 4
