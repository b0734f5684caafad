"""Signals that arrive during a call. The endless calls would take hours if they were waited for."""

import faulthandler
import os
import signal
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import fuzzing
import numpy as np
import pytest
from support import ROOT, assert_close, record, run_python
from traffic import traffic

import fusec
from fusec import barrier
from fusec.dialects.tensors import spec_of
from fusec.heap import Heap
from fusec.programs import cpu_dispatch as dispatch
from fusec.programs import interruptible
from fusec.runtime.arguments import bind_sizes
from fusec.runtime.cpu import launch
from fusec.targets.cpu.emitter import polling

ENDLESS = np.linspace(0, 1, 3_000_000)


@contextmanager
def signalled(action):
    """Has a handler call `action` whenever it finds the native call of a new plan running."""
    last = None

    def handle(_, frame):
        nonlocal last
        before, last = last, (frame, frame.f_lasti)
        if before == last and "plan_and_run" in frame.f_code.co_qualname:
            action()

    def plan_and_start(*given, plan_for=dispatch.plan_for):
        planned = plan_for(*given)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        return planned

    previous = signal.signal(signal.SIGALRM, handle)
    try:
        with mock.patch.object(dispatch, "plan_for", plan_and_start):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt(function, *arguments):
    faulthandler.dump_traceback_later(300, exit=True, file=2)
    try:
        with (
            pytest.raises(KeyboardInterrupt),
            signalled(partial(signal.raise_signal, signal.SIGINT)),
        ):
            function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


def density(a):
    return np.exp(-((a[:, None] - a) ** 2)).sum(1)


def test_ctrl_c_ends_a_jitted_and_a_compiled_call():
    jitted, small = fusec.jit(density), ENDLESS[:2000]
    for function in jitted, fusec.compile(jitted.ir(ENDLESS)):
        interrupt(function, ENDLESS)
        assert_close(function(small), density(small))


def test_ctrl_c_ends_a_call_of_many_short_kernels():
    @fusec.jit
    def smooth(x):
        for _ in range(100):
            x = barrier(density(x))
        return x

    interrupt(smooth, np.ones(10_000))


def test_ctrl_c_ends_a_call_of_one_long_task():
    @fusec.jit
    def energies(scales, a):
        return np.exp(scales[:, None, None] * (a[:, None] - a)).sum((1, 2))

    interrupt(energies, np.ones(8), ENDLESS)
    assert (energies(np.ones(8), np.zeros(300)) == 90_000).all()


def test_ctrl_c_ends_a_loop_that_became_one_reduction():
    @fusec.jit
    def checksum(count):
        total = 0
        for i in range(count):
            total += (i ^ (i >> 3)) % 7
        return total

    assert checksum(3000) == checksum.traced_function(3000)
    interrupt(checksum, 10**14)


def test_ctrl_c_ends_an_onnx_call():
    from onnx_models import model

    source = model(
        """density (double[N, 1] column, double[N] row) => (double[N, 1] y) {
            axes = Constant<value_ints = [1]>()
            difference = Sub(column, row)
            weights = Exp(difference)
            y = ReduceSum(weights, axes)
        }"""
    )
    session = fusec.onnx.InferenceSession(source)
    interrupt(session.run, None, {"column": ENDLESS[:, None], "row": ENDLESS})
    assert (
        session.run(None, {"column": np.ones((2000, 1)), "row": np.ones(2000)})[0] == 2000
    ).all()


def test_ctrl_c_ends_a_torch_call():
    import torch

    @torch.compile(backend="fusec", dynamic=True)
    def add_energy(total, a):
        total += (a[:, None] - a).exp().sum()

    interrupt(add_energy, total := torch.zeros(1, dtype=torch.float64), torch.from_numpy(ENDLESS))
    add_energy(total, torch.ones(2000, dtype=torch.float64))
    assert total == 2000**2


def advance(steps, velocity, position):
    steps += 1
    velocity[1:] += density(position)[1:]
    return density(position * 2)


def test_an_interrupted_call_has_written_nothing():
    jitted, steps, velocity = fusec.jit(advance), np.zeros((), int), np.zeros_like(ENDLESS)
    interrupt(jitted, steps, velocity, ENDLESS)
    assert steps == 0 and not velocity.any()


def unread(cache, n, a):
    cache[n] = 1
    cache[n + 1] += cache[n]
    cache[:2] = 5
    a += 1
    return density(a)


def read(cache, n, a):
    cache[n] = 1
    return density(a + cache[0])


@pytest.mark.parametrize("function", [unread, read])
def test_ctrl_c_ends_a_call_that_starts_with_an_update(function, monkeypatch):
    late = record(monkeypatch, interruptible, "with_late_writes")
    interrupt(fusec.jit(function), cache := np.zeros(100_000), 3, a := ENDLESS.copy())
    assert not cache.any() and (a == ENDLESS).all()
    graph = interruptible.with_late_writes(*late[0])
    sizes = bind_sizes([spec_of(graph.args[0])], [cache], ["cache"])
    stored = traffic(graph, defaultdict(lambda: 10, sizes)).stored
    assert (stored >= cache.nbytes) == (function is read)


@pytest.mark.parametrize("writes", [1, 2])
@pytest.mark.parametrize("function", [unread, read])
def test_late_updates_store_the_same(function, writes, monkeypatch):
    monkeypatch.setattr(interruptible, "writes_needed", lambda *_: writes)
    ours, theirs = ((np.arange(900.0), 3, np.linspace(0, 1, 50)) for _ in range(2))
    assert_close(fusec.jit(function)(*ours), function(*theirs))
    assert (ours[0] == theirs[0]).all() and (ours[2] == theirs[2]).all()


def smooth(u, v, steps):
    for _ in range(steps):
        v[1:-1] = (u[2:] + u[:-2]) / 2
        u[1:-1] = (v[2:] + v[:-2]) / 2 + 1


def test_ctrl_c_ends_a_long_loop_that_a_short_call_runs_in_place(monkeypatch):
    jitted, u, v = fusec.jit(smooth, strict=True), np.zeros(50_000), np.zeros(50_000)
    jitted(u, v, 20)
    late = record(monkeypatch, interruptible, "with_late_writes")
    interrupt(jitted, u, v, 10**10)
    assert u[25_000] == 20 and v[25_000] == 19 and not late
    jitted(u, v, 5000)  # This is long enough to run on copies.
    assert u[25_000] == 5020 and v[25_000] == 5019 and u[0] == 0


COUNTING = """
func.func @main(%calls: tensor<i64>, %limit: tensor<i64>) -> tensor<i64> {
  %one = graph.fill {value = 1} : tensor<i64>
  %more = graph.add %calls, %one
  graph.assign %calls, %more
  %last = scf.while (%n = %one) : (tensor<i64>) -> tensor<i64> {
    %differs = graph.ne %n, %limit
    %goes_on = graph.item %differs : i1
    scf.condition(%goes_on) %n : tensor<i64>
  } do {
  ^bb0(%m: tensor<i64>):
    %next = graph.add %m, %one
    scf.yield %next : tensor<i64>
  }
  func.return %last : tensor<i64>
}"""


def test_ctrl_c_ends_an_endless_loop_that_has_written_nothing():
    count, calls = fusec.compile(COUNTING), np.zeros((), int)
    interrupt(count, calls, 0)
    assert calls == 0
    assert count(calls, 1000) == 1000 and calls == 1


def test_ctrl_c_ends_work_on_a_size_from_data_that_could_follow_a_write():
    function = fusec.compile("""
    func.func @main(%calls: tensor<i64>, %k: tensor<i64>) -> tensor<?xf64, #graph.dims<_n>> {
      %n = graph.item %k : i64
      graph.bind %n {size = _n}
      %more = graph.add %calls, %k
      graph.assign %calls, %more
      %rows = graph.iota {axis = 0} : tensor<?x?xf64, #graph.dims<_n, _n>>
      %columns = graph.iota {axis = 1} : tensor<?x?xf64, #graph.dims<_n, _n>>
      %gaps = graph.sub %rows, %columns
      %bounded = graph.tanh %gaps
      %sums = graph.sum %bounded {axes = [1]}
      func.return %sums : tensor<?xf64, #graph.dims<_n>>
    }""")
    interrupt(function, calls := np.zeros((), int), len(ENDLESS))
    assert calls == 0
    assert function(calls, 1) == 0 and calls == 1


def test_other_threads_run_during_a_loop():
    """Only another thread sends the signal, which it could not if the loop kept the GIL."""
    count = fusec.compile(COUNTING)
    count(np.zeros((), int), 5)
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        count(np.zeros((), int), 0)
    timer.join()


def test_a_row_that_is_written_early_costs_no_copy_of_its_cache(monkeypatch):
    monkeypatch.setattr(interruptible, "LONGEST_UNWATCHED_WORK", 1)
    monkeypatch.setattr(interruptible, "WORK_PER_COPIED_BYTE", 4)
    source = """
    !cache = tensor<4096x64xf32>
    func.func @main(%cache: !cache, %row: tensor<1x64xf32>, %q: tensor<64x16xf32>)
        -> tensor<4096x16xf32> {
      %new = graph.update_slice %cache, %row {start = [7, 0]}
      graph.assign %cache, %new
      %scores = graph.matmul %new, %q
      func.return %scores : tensor<4096x16xf32>
    }"""
    cache, row, q = np.zeros((4096, 64), "f4"), np.ones((1, 64), "f4"), np.ones((64, 16), "f4")
    late = record(monkeypatch, interruptible, "with_late_writes")
    assert (fusec.compile(source)(cache, row, q) == cache @ q).all() and cache.sum() == 64
    assert not late
    monkeypatch.setattr(interruptible, "BYTES_PER_WORK_OF_A_PART", 1 << 40)
    assert (fusec.compile(source)(cache, row, q) == cache @ q).all() and late


def test_a_call_that_has_begun_to_write_is_finished(monkeypatch):
    monkeypatch.setattr(interruptible, "LONGEST_UNWATCHED_WORK", 1 << 62)
    jitted, position = fusec.jit(advance), np.zeros(25_000)
    jitted(np.zeros((), int), np.zeros_like(position), position)
    steps, velocity = np.zeros((), int), np.zeros_like(position)
    timer = threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        jitted(steps, velocity, position)
        timer.join()
    assert (velocity[1:] == steps * len(position)).all()


def test_a_handler_that_returns_sees_the_old_values_and_spoils_nothing():
    jitted, other, seen = fusec.jit(advance), fusec.jit(lambda x: (x * 2).sum()), []
    other(ones := np.ones(1_000_000))
    length = 12_000
    while (0, 2_000_000) not in seen:
        seen.clear()
        steps, velocity, position = np.zeros((), int), np.zeros(length), np.zeros(length)
        with signalled(lambda: seen.append((steps + velocity.sum(), other(ones)))):  # noqa: B023
            result = jitted(steps, velocity, position)
        assert steps == 1 and velocity[0] == 0
        assert (velocity[1:] == length).all() and (result == length).all()
        assert set(seen) <= {(0, 2_000_000), (steps + velocity.sum(), 2_000_000)}
        length += length // 2
        assert length < 200_000


@pytest.mark.parametrize("threads", ["1", "3"])
def test_the_pool_outlasts_ctrl_c_and_a_handler_that_forks(threads):
    script = """
        import os
        from test_signals import ENDLESS, density, interrupt, signalled
        from fusec.runtime.cpu import threads

        jitted, children, length = fusec.jit(density), [], 16_000
        interrupt(jitted, ENDLESS)
        assert not threads._pool[threads.Pool.TAKEN]
        while not children:
            with signalled(lambda: children or children.append(os.fork())):
                result = jitted(np.zeros(length))
            assert (result == length).all()
            length += length // 2
        print(os.wait()[1] if children[0] else "child")
    """
    folders = [str(ROOT / "tests"), str(ROOT / "tests/runtime"), os.environ.get("PYTHONPATH", "")]
    printed = run_python(script, FUSEC_NUM_THREADS=threads, PYTHONPATH=os.pathsep.join(folders))
    assert printed == "child\n0\n"


def test_dropping_a_result_runs_no_python_that_would_swallow_ctrl_c():
    result, events = fusec.jit(np.negative)(np.ones(100_000)), []
    sys.setprofile(lambda _, event, __: events.append(event))
    del result
    sys.setprofile(None)
    assert "call" not in events


def test_a_handler_may_call_while_the_heap_is_in_use(monkeypatch):
    negative, x, inner = fusec.jit(np.negative), np.ones(100_000), []
    monkeypatch.setattr(
        Heap, "take", lambda *given, take=Heap.take: inner.append(negative(x * 2)) or take(*given)
    )
    assert (negative(x) == -1).all() and (inner[0] == -2).all()


def test_many_arrays_can_be_written_late(monkeypatch):
    @fusec.jit
    def add_up(arrays):
        for number, x in enumerate(arrays):
            x += number

    monkeypatch.setattr(interruptible, "writes_needed", lambda *_: 2)
    add_up(arrays := [np.zeros(5) for _ in range(20)])
    assert (np.arange(20) == np.stack(arrays).T).all()


def test_late_writes_and_polls_change_no_result(monkeypatch):
    monkeypatch.setattr(interruptible, "LONGEST_UNWATCHED_WORK", 1)
    monkeypatch.setattr(launch, "LONGEST_TASK", 1)
    monkeypatch.setattr(polling, "STEPS_BETWEEN_POLLS", 10)
    monkeypatch.setattr(interruptible, "WORK_PER_COPIED_BYTE", 1)
    for seed in range(12):
        fuzzing.run("programs", seed)


def _endless_while(x):
    n = x[0]
    while n >= 0:
        n = n * 3 % 7
    return n


def _long_for(x):
    s = x[0]
    for _ in range(10**13):
        s = s * 0.5 + 1
    return s


def _one_endless_task(x):
    found = np.zeros_like(x)
    for i in range(len(x)):
        n = x[i]
        while n >= 0.999:
            n = n * n
        found[i] = n
    return found


@pytest.mark.parametrize("function", [_endless_while, _long_for, _one_endless_task])
def test_ctrl_c_ends_a_loop_that_runs_in_one_kernel(function):
    interrupt(fusec.jit(function, strict=True), np.linspace(0, 1, 500))
