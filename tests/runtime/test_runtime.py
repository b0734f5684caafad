"""Threads and memory."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import ROOT, assert_close, assert_same, run_python

import fusec
from fusec.heap import Heap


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


def test_a_fork_while_other_threads_trace_compile_and_call():
    script = """
        import faulthandler, gc, itertools, multiprocessing, threading
        x, parked, done = np.ones((2000, 300), "f4"), threading.Event(), threading.Event()
        total = fusec.jit(lambda x: (x + 1).sum())

        def work(n):
            assert total(x) == 2 * x.size
            assert (fusec.jit(lambda x: x[:, :n].sum(1))(x) == n).all()

        def in_child(n):
            faulthandler.dump_traceback_later(100, exit=True)
            work(n)
            assert gc.isenabled()

        def repeat(step):
            for n in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                step(n)

        def stop_while_tracing(x):
            parked.set()
            done.wait()
            return x + 1

        work(1)
        threads = [threading.Thread(target=fusec.jit(stop_while_tracing), args=[x])]
        threads[0].start()
        parked.wait()
        for step in (lambda n: work(n % 50), lambda n: total(x)):
            threads.append(threading.Thread(target=repeat, args=[step]))
            threads[-1].start()
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=in_child, args=[60 + n]) for n in range(4)]
        for child in children:
            child.start()
        done.set()
        for each in (*threads, *children):
            each.join()
        print({child.exitcode for child in children}, gc.isenabled())
    """
    assert run_python(script, FUSEC_NUM_THREADS="3") == "{0} True\n"


def test_a_call_works_after_ctrl_c():
    script = "import interruptions; print(interruptions.failing_places(6))"
    assert run_python(script, PYTHONPATH=str(ROOT / "tests")).endswith("[]\n")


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


def test_a_function_that_is_dropped_leaves_nothing():
    def blocks_after_more():
        for _ in range(30):
            fusec.jit(lambda x: x - x.max())(np.ones(300))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after_more()
    assert blocks_after_more() - before < 300


def test_bits_do_not_depend_on_the_thread_count():
    script = """
        import hashlib
        x = np.random.default_rng(0).standard_normal((3001, 701), np.float32)
        f = fusec.jit(lambda x: (x.sum(), x.var(0), x.sum(1), np.exp(x).mean()))
        print(hashlib.sha256(b"".join(r.tobytes() for _ in range(5) for r in f(x))).hexdigest())
    """
    assert len({run_python(script, FUSEC_NUM_THREADS=str(n)) for n in (1, 2, 7)}) == 1
