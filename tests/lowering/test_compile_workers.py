"""Other processes compile kernels when those queue up, and nothing depends on their doing so."""

import os
import sys
import time
from uuid import uuid4

import numpy as np
import pytest
from support import assert_same, record, run_python

import fusec
from fusec.targets.cpu import codegen, description, workers

TEXT = "define i32 @f(i32 %x) { %y = mul i32 %x, 7 \n ret i32 %y }"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def pool(monkeypatch):
    """Gives workers that have not been started, and lets them exit afterwards."""
    monkeypatch.setenv("FUSEC_NUM_THREADS", "2")
    monkeypatch.setattr(workers, "PATIENCE", 10)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 2)
    monkeypatch.setattr(codegen, "WORKERS", made := workers.Workers())
    yield made
    wait_until(lambda: not made._running())


def start(pool):
    pool.count_wait(11)
    wait_until(lambda: all(each.is_ready for each in pool._running()))


def new_kernel_runs():
    factor, x = 1 + uuid4().int % 2**40, np.arange(50)
    assert_same(fusec.jit(lambda x: x * factor)(x), x * factor)


def test_a_worker_makes_the_same_code_and_it_is_kept(pool, monkeypatch):
    new_kernel_runs()
    expected, kept = codegen.start_compiling(TEXT).result(), []
    start(pool)
    here = record(monkeypatch, codegen, "_object_code")
    assert codegen.start_compiling_anywhere(TEXT, kept.append, True)() == expected
    new_kernel_runs()
    assert kept == [expected] and not any(is_kernel for _, _, is_kernel, *_ in here)


def test_a_forked_child_compiles_what_its_parent_is_waiting_for(pool):
    start(pool)
    code = codegen.start_compiling_anywhere(TEXT, lambda _: time.sleep(0.5), True)
    expected = codegen.start_compiling(TEXT).result()
    if not (child := os.fork()):
        is_alone = pool.offer(description.processor(), TEXT, print) is None
        os._exit(0 if is_alone and code() == expected else 1)
    assert os.waitpid(child, 0)[1] == 0 and code() == expected


def test_bad_code_fails_here_and_workers_are_not_tried_again(pool):
    start(pool)
    with pytest.raises(RuntimeError, match="LLVM IR parsing error"):
        codegen.start_compiling_anywhere("define nonsense", print, True)()
    wait_until(lambda: not pool._running())
    start(pool)
    assert not pool._running()
    new_kernel_runs()


@pytest.mark.parametrize(
    ("executable", "threads", "count"),
    [("/no/such/python", 2, 1), ("/no/such/python", 64, 3), ("uwsgi", 2, 0), ("python", 1, 0)],
)
def test_compiles_go_on_where_no_worker_can_start(pool, monkeypatch, executable, threads, count):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", executable)
        patch.setenv("FUSEC_NUM_THREADS", str(threads))
        start(pool)
    assert [each.has_failed for each in pool._workers] == [True] * count
    new_kernel_runs()


def test_waits_that_are_far_apart_start_nothing(pool, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", -100)
    for _ in range(5):
        pool.count_wait(6)
    assert not pool._workers


def test_an_exit_waits_for_the_jobs_but_not_for_an_idle_worker():
    script = f"""
        import time
        from fusec.targets.cpu import codegen, workers
        workers.IDLE_SECONDS = 1000
        workers.WORKERS.count_wait(1)
        while not workers.WORKERS._workers[0].is_ready:
            time.sleep(0.02)
        codegen.start_compiling_anywhere({TEXT!r}, lambda code: print("kept"), True)
    """
    assert run_python(script, FUSEC_NUM_THREADS="2") == "kept\n"
