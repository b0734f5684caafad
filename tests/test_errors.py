"""A FusecError is also the standard error for the same input, wherever it is moved or sent."""

import pickle

import pytest

from fusec.dialects.errors import ERRORS, FusecError, located


@pytest.mark.parametrize("standard", ERRORS)
def test_an_error_keeps_its_kind(standard):
    error = located(standard("too far"), "f.py:1:2")
    for each in (error, pickle.loads(pickle.dumps(error)), located(error, "g.py:3:4")):
        assert isinstance(each, FusecError)
        assert isinstance(each, standard)
        assert (str(each), each.cause, each.place) == ("f.py:1:2: too far", "too far", "f.py:1:2")
    moved = error.at("g.py:3:4")
    assert (type(moved), str(moved)) == (type(error), "g.py:3:4: too far")
