"""The report names each fallback of a kernel, and none where the fast path is taken."""

import numpy as np
import pytest

import fusec


def ones(*shape):
    return np.ones(shape, "f4")


def outer_sum(a, b):
    return (a[:, :, None] * b).sum(1)


def count(totals, at):
    np.add.at(totals, at, 1)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (outer_sum, (ones(30, 5), ones(5, 3)), "a product of 30 x 5 x 3 is a plain sum"),
        (np.take, (ones(1000), np.arange(900)), "a load takes each lane by itself"),
        (lambda x: x[::7] + 1, (ones(7000),), "a load takes each lane by itself"),
        (count, (ones(100), np.arange(90)), "a loop takes one element at a time, as its steps"),
    ],
)
def test_a_fallback_is_reported(function, arguments, expected):
    report = fusec.jit(function).explain(*arguments)
    (found,) = (line for line in report.slow_paths if expected in line)
    assert found in str(report).partition("\n\nSlow paths:\n")[2].splitlines()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (np.matmul, (ones(300, 50), ones(50, 64))),
        (np.matmul, (ones(300, 500), ones(500))),
        (lambda x: x - x.mean(1, keepdims=True), (ones(300, 300),)),
        (lambda x: x[::2] + 1, (ones(1000),)),
    ],
)
def test_a_fast_path_is_not(function, arguments, vector_bits):
    report = fusec.jit(function).explain(*arguments)
    assert report.slow_paths == [] and "Slow paths" not in str(report)
