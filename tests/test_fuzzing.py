"""The long run's own parts, and a sample of the kinds of graph that no other test draws."""

import os
import signal
import threading
import time

import fuzzing
import pytest
from drawing import UNCUT
from random_programs import Program


@pytest.mark.parametrize(("kind", "count"), [("onnx", 8), ("torch", 3), ("optimizers", 20)])
def test_sample(kind, count):
    for seed in range(count):
        fuzzing.run(kind, seed)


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
