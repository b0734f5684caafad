"""The long run's own parts, and a sample of the kinds of graph that no other test draws."""

import os
import signal
import threading
import time
from contextlib import nullcontext

import fuzzing
import pytest
import random_programs
from drawing import UNCUT
from random_programs import Program

import fusec


@pytest.mark.parametrize(
    ("kind", "count"), [("onnx", 8), ("torch", 3), ("optimizers", 20), ("complex", 20)]
)
def test_sample(kind, count):
    for seed in range(count):
        fuzzing.run(kind, seed)


@pytest.mark.parametrize("seed", range(14))
def test_python_loops(seed):
    fuzzing.run("python-loops", seed)


def test_a_loop_that_drops_a_step_is_found(monkeypatch):
    def jit(function, policy, real=fusec.jit):
        function.__globals__["range"] = lambda *bounds: range(*bounds)[:-1]
        return real(function, policy=policy)

    monkeypatch.setattr(fusec, "jit", jit)
    with pytest.raises(AssertionError, match=r"Mismatched elements|is not near"):
        fuzzing.run("python-loops", 1)


@pytest.mark.parametrize("seed", range(10))
def test_the_numba_target_gives_a_second_opinion(seed):
    fuzzing.run("second-opinion", seed)


@pytest.mark.parametrize(
    ("broken", "verdict"),
    [
        (["cpu"], "The cpu target departs from the reference, and the numba target agrees"),
        (["numba"], "The numba target departs from the reference, and the cpu target agrees"),
        (["cpu", "numba"], "The cpu target departs from the reference, and the numba target does"),
    ],
)
def test_a_report_says_which_target_is_wrong(broken, verdict, monkeypatch):
    def jit(function, policy, target):
        return lambda *given: function(*given)[:: -1 if target in broken else 1]

    monkeypatch.setattr(fusec, "jit", jit)
    monkeypatch.setattr(random_programs, "guarded_buffers", lambda *_: nullcontext())
    seed = next(n for n in range(99) if len({*(p := Program(n)).results}) > 1 and p.inexact)
    with pytest.raises(AssertionError, match=verdict):
        random_programs.check(seed, second_opinion=True)


def test_a_failure_is_shrunk_to_the_step_that_causes_it():
    def failure_of(cuts):
        program = Program(seed, cuts=cuts)
        return ("wrong", program) if "np.pad" in program.source else None

    seed = next(n for n in range(500) if len((p := Program(n)).lines) > 9 and "np.pad" in p.source)
    _, program = fuzzing.shrink(failure_of, failure_of(UNCUT))
    assert len(program.lines) <= 2
    assert max(program.specs[0][0], default=0) <= 2


def test_a_crash_is_reported():
    child = fuzzing.Child()

    def crash():
        while not (child.process and child.process.pid):
            time.sleep(0.001)
        os.kill(child.process.pid, signal.SIGKILL)

    threading.Thread(target=crash).start()
    assert child.failure_of("programs", 0)[0] == "crash with exit code -9"
