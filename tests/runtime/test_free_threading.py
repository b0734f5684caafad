"""What the native entry must not leave to the GIL. Each test shows it on any build of Python."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import fusec
from fusec.programs import cpu_dispatch as dispatch
from fusec.programs import native_dispatch
from fusec.runtime.cpu import entry

ACCUMULATE = """
func.func @main(%total: tensor<?xi64, #graph.dims<N>>, %x: tensor<?xi64, #graph.dims<N>>,
                %n: tensor<i64>) -> tensor<?xi64, #graph.dims<N>> {
  %product = graph.mul %x, %n
  %sum = graph.add %total, %product
  graph.assign %total, %sum
  func.return %sum : tensor<?xi64, #graph.dims<N>>
}"""


def ones(length=300):
    return np.ones(length, np.int64)


def planned():
    """A dispatcher with one plan."""
    dispatcher = dispatch.CpuDispatcher()
    dispatcher.plan_and_run(fusec.compile(ACCUMULATE).executable, (ones(), ones(), 2))
    return dispatcher


def test_a_call_owns_plans_that_are_dropped_as_soon_as_they_are_found():
    class Dropping(list):
        __getitem__ = list.pop

    plans = Dropping(planned().plans)
    table = weakref.ref(next(iter(plans))[0][0])
    assert (entry.runner(plans)(ones(), ones(), 2) == 3).all()
    assert not plans and table() is None


def test_a_call_that_gives_up_lets_go_of_its_plans():
    dispatcher, x = planned(), ones()
    (plans,) = dispatcher.plans
    references = sys.getrefcount(plans), sys.getrefcount(plans[0])
    assert dispatcher.run(x, x, 2) is None
    assert dispatcher.run(x, x.copy(), 1 << 70) is None
    assert dispatcher.run(x[1:], x.copy(), 2) is None
    assert (sys.getrefcount(plans), sys.getrefcount(plans[0])) == references


def span_of(array, is_written=False):
    start, end = byte_bounds(array)
    return start, 2 * end + is_written


@pytest.mark.parametrize("is_locked", [False, True])
def test_addresses_that_another_thread_is_recording_are_not_trusted(is_locked):
    dispatcher, x, y = planned(), ones(), ones()
    assert dispatcher.run(x, y, 0) is not None
    (((_, kept),),) = dispatcher.plans
    spans = [0, *span_of(x, is_written=True), *span_of(y)]
    (record,) = (each for each in kept if type(each) is np.ndarray and [*each[:5]] == spans)
    record[0], record[3:5] = is_locked, span_of(x)
    assert (dispatcher.run(x, x, 0) is None) == is_locked
    assert record[0] == is_locked


def test_threads_call_while_others_clear_the_plans(target, monkeypatch):
    monkeypatch.setattr(native_dispatch, "MAX_LAYOUTS", 2)
    compiled = fusec.compile(ACCUMULATE)

    def work(number):
        total = ones(1200)[:: number + 1] if target == "cpu" else ones(300 + 4 * number)
        for _ in range(rounds := 300 if target == "cpu" else 20):
            result = compiled(total, ones(len(total)), number)
        return (result == rounds * number + 1).all()

    interval = sys.getswitchinterval()
    work(0)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
