"""Loops whose steps are batched or threaded, against the same steps taken in order."""

import pytest
from random_loops import Nest

import fusec


@pytest.mark.parametrize("seed", range(300, 360))
def test_random_nest_in_the_evaluator(seed):
    nest = Nest(seed)
    nest.check(fusec.compile(nest.batched()[0]).reference)


@pytest.mark.parametrize("seed", range(400, 408))
def test_random_nest(seed):
    nest = Nest(seed)
    nest.check(fusec.compile(nest.module()))
