"""Which launches the threads share."""

import numpy as np
import pytest
from support import assert_same

import fusec
from fusec.runtime.cpu import launch, threads


@pytest.mark.skipif(threads.thread_count() == 1, reason="it needs two threads")
def test_a_short_launch_is_shared_only_after_another_has_spread_the_data():
    @fusec.jit
    def doubled_twice(x, y):
        return fusec.barrier(x + x)[: len(y)] + y

    def shared_launches(x, y):
        assert_same(doubled_twice(x, y), (x + x)[: len(y)] + y)
        before = threads._pool[threads.Pool.GENERATION]
        doubled_twice(x, y)
        return threads._pool[threads.Pool.GENERATION] - before

    per_thread, _ = launch.grain()
    short, long = (np.ones(n, "f4") for n in (per_thread // 6, per_thread))
    assert shared_launches(short, short) == 0
    assert shared_launches(long, short) == 2
    assert shared_launches(long, short[:100]) == 1
