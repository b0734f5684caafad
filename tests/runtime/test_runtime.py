"""Threads, memory and the kernel cache."""

import ctypes
import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same, run_python

import fusec
from fusec.runtime.arena import Lifetime, pack
from fusec.runtime.heap import Heap

COUNT_COMPILES = """
    from fusec.backends import engine
    x = np.arange(1e6, dtype="f4")
    assert fusec.jit(lambda x: (x * 2).max())(x) == 1999998
    print(engine.compiled_count)
"""


def test_a_second_process_compiles_nothing_and_a_damaged_entry_does_no_harm(tmp_path):
    def compiles():
        return int(run_python(COUNT_COMPILES, FUSEC_CACHE_DIR=str(tmp_path)))

    with ThreadPoolExecutor() as pool:
        assert max(pool.map(lambda _: compiles(), range(3))) > 0
    assert compiles() == 0
    first, second, third, *_ = sorted(tmp_path.iterdir())
    first.write_bytes(first.read_bytes()[:-9])
    second.write_bytes(third.read_bytes())
    assert compiles() == 2
    assert compiles() == 0


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert int(run_python(COUNT_COMPILES, FUSEC_CACHE_DIR=str(tmp_path / "file" / "cache"))) > 0


def test_many_threads_call_and_compile_at_once(normal):
    jitted = fusec.jit(lambda x: (x - x.mean(0)).max(1))
    inputs = [normal(2000 + n, 40 + n % 2) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(jitted, inputs * 20))
    for x, result in zip(inputs * 20, results, strict=True):
        assert_close(result, (x - x.mean(0, np.float64)).max(1))


def test_a_forked_child_runs_parallel_kernels():
    script = """
        import multiprocessing
        x = np.ones(3_000_000, "f4")
        total = fusec.jit(lambda x: (x + 1).sum())
        def work(n):
            return float(total(x * n))
        total(x)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, [1, 2]), work(3))
    """
    assert run_python(script, FUSEC_NUM_THREADS="3") == "[6000000.0, 9000000.0] 12000000.0\n"


def test_memory_is_reused_only_after_its_last_view_is_gone(normal):
    jitted, x = fusec.jit(lambda x, k: x + k), normal(100_000)
    view = jitted(x, 1.0)[5:]
    address = jitted(x, 2.0).ctypes.data
    assert jitted(x, 3.0).ctypes.data == address
    assert_same(view, x[5:] + 1)


def test_peak_memory_is_the_result_and_small_scratch(normal, monkeypatch):
    @fusec.jit
    def f(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) - x.mean(0) * x.std(0)

    x = normal(8000, 500)
    f(x)
    sizes, take = [], Heap.take
    monkeypatch.setattr(Heap, "take", lambda heap, size: sizes.append(size) or take(heap, size))
    tracemalloc.start()
    f(x)
    peak = tracemalloc.get_traced_memory()[1] + sum(sizes)
    tracemalloc.stop()
    assert x.nbytes <= peak < 1.2 * x.nbytes


def test_calls_leak_nothing(normal):
    jitted, x = fusec.jit(lambda x, k: (x * k, x.sum())), normal(300)
    jitted(x, 2)
    references, blocks = sys.getrefcount(x), sys.getallocatedblocks()
    for n in range(20_000):
        jitted(x, n)
    assert sys.getrefcount(x) == references
    assert sys.getallocatedblocks() - blocks < 1000


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(1, 500)), max_size=12))
def test_buffers_alive_together_never_overlap(drawn):
    lifetimes = [Lifetime(first, first + length, size) for first, length, size in drawn]
    offsets, end = pack(lifetimes, 0, 64)
    for time in range(14):
        spans = sorted(
            (at, at + x.size)
            for at, x in zip(offsets, lifetimes, strict=True)
            if x.first <= time <= x.last
        )
        edges = [edge for span in spans for edge in span] + [end]
        assert edges == sorted(edges)


def test_dead_buffers_are_reused():
    assert pack([Lifetime(n, n + 1, 6400) for n in range(10)], 0, 64)[1] == 12800


def against_guard_pages(values, at_end):
    """A copy that starts just after, or ends just before, memory that faults."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, size + mmap.PAGESIZE):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (size - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("width", [1, 3])
def test_kernels_stay_inside_their_buffers_at_every_tail_length(dtype, width):
    def f(x, out):
        out[...] = x[::-1] + np.pad(x, ((2, 0), (0, 0)))[:-2]
        return x.max(), x.max(1), x[::2] + 1

    jitted = fusec.jit(f)
    for length in range(4, 135):
        x = (np.arange(length * width) % 100).astype(dtype).reshape(length, width)
        expected = np.empty_like(x)
        ours = [against_guard_pages(each, at_end=length % 2) for each in (x, expected)]
        assert_same((*jitted(*ours), ours[1]), (*f(x, expected), expected))


def test_bits_do_not_depend_on_the_thread_count():
    script = """
        import hashlib
        x = np.random.default_rng(0).standard_normal((3001, 701), np.float32)
        f = fusec.jit(lambda x: (x.sum(), x.var(0), x.sum(1), np.exp(x).mean()))
        print(hashlib.sha256(b"".join(r.tobytes() for _ in range(5) for r in f(x))).hexdigest())
    """
    assert len({run_python(script, FUSEC_NUM_THREADS=str(n)) for n in (1, 2, 7)}) == 1
