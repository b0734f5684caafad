"""The expanded math functions. tools/sweep_math.py measures them exhaustively."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusec
from fusec.dialects import dtypes
from fusec.dialects.dtypes import F32, F64

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "tools/sweep_math.py"))
FUNCTIONS = SWEEP["REFERENCES"]
compiled, reference, sample = SWEEP["compiled"], SWEEP["reference"], SWEEP["sample"]
WITHIN_4_ULP = {"erf", "tanh", "pow", "tan", "asin", "sinh", "cosh", "asinh", "acosh", "atanh"}
BOUNDS = dict.fromkeys(WITHIN_4_ULP, 4) | {"erfc": 4, "ndtr": 4, "log_ndtr": 6, "lgamma": 6}

each_function = pytest.mark.parametrize("name", FUNCTIONS)
each_float = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def run(name, dtype, *operands):
    arrays = np.broadcast_arrays(*(np.array(each, dtype.numpy, ndmin=1) for each in operands))
    return compiled(name, dtype)(*(array.flatten() for array in arrays))


def assert_accurate(name, dtype, *operands):
    if dtype is F64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than float64")
    errors = SWEEP["errors_of"](name, dtype, [*operands])
    at = errors.argmax()
    assert errors[at] <= BOUNDS.get(name, 2), [each[at] for each in operands]


def assert_same_bits(found, expected):
    """NaNs may differ in sign and payload."""
    pair = [np.where(np.isnan(each), np.nan, each) for each in (found, expected)]
    np.testing.assert_array_equal(*(each.view(f"u{found.itemsize}") for each in pair))


def landmarks(dtype):
    """Where a function ends, overflows, underflows or changes formula, with the floats nearby."""
    info = np.finfo(dtype.numpy)
    ends = [float(end) for end in (info.smallest_subnormal, info.smallest_normal, info.max)]
    logs = [log(end) + step for end in ends for log in (math.log, math.log2) for step in (-1, 0)]
    places = [0, 0.5, 1, 2, 3, 4, 6, 10, 20, np.pi / 2, 2**16, 2**26, 2**30, 2**55, np.inf, np.nan]
    places += [8, 14, 27, 28, 38, 40, 2**60]
    places += [2**info.nmant, 2 ** (info.nmant + 1), math.log(info.max) + math.log(2)]
    values = np.array([*places, *ends, *logs], dtype.numpy)
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    return np.concatenate([values, -values])


def landmark_operands(name, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[landmarks(dtype)] * FUNCTIONS[name].nin)]


@each_float
@each_function
def test_samples_are_accurate(name, dtype):
    count = 3000 if name in SWEEP["IN_MPMATH"] and dtype is F64 else 60000
    assert_accurate(name, dtype, *sample(name, dtype, count))


@each_float
@each_function
def test_special_values(name, dtype):
    operands = landmark_operands(name, dtype)
    assert_accurate(name, dtype, *operands)
    found, exact = run(name, dtype, *operands), reference(name, *operands)
    special = ~np.isfinite(exact.astype(dtype.numpy)) | (exact == 0) | (abs(exact) == 1)
    assert_same_bits(found[special], exact.astype(dtype.numpy)[special])


@each_float
@each_function
def test_scalars_and_vectors_agree(name, dtype):
    arguments = ["%x", "%y"][: FUNCTIONS[name].nin]
    tensor = f"tensor<{dtype}>"
    scalar = fusec.compile(
        f"func.func @main({', '.join(f'{each}: {tensor}' for each in arguments)}) -> {tensor} {{"
        f" %r = graph.{name} {', '.join(arguments)}  func.return %r : {tensor} }}"
    )
    # An odd count leaves a tail, and huge angles land beside ordinary ones.
    operands = [each[:301] for each in sample(name, dtype, 600, seed=1)]
    alone = np.array([scalar(*map(np.array, point)) for point in zip(*operands, strict=True)])
    assert_same_bits(run(name, dtype, *operands), alone)


@each_float
def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype.numpy)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, exponents)
    np.testing.assert_array_equal(run("exp2", dtype, exponents), powers)
    np.testing.assert_array_equal(run("pow", dtype, 2, exponents), powers)
    np.testing.assert_array_equal(run("log2", dtype, powers), exponents)


@each_float
def test_whole_results_are_exact(dtype):
    exponents = range(11 if dtype is F32 else 23)
    tens = [float(10**k) for k in exponents]
    np.testing.assert_array_equal(run("log10", dtype, tens), exponents)
    np.testing.assert_array_equal(run("pow", dtype, 10, exponents), tens)
    whole = np.arange(-255, 256)
    np.testing.assert_array_equal(run("cbrt", dtype, whole**3), whole)
    small = np.arange(-20, 21)
    for exponent in range(4):
        np.testing.assert_array_equal(run("pow", dtype, small, exponent), small**exponent)


@each_float
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_never_pass_one(name, dtype):
    peak = {"sin": np.pi / 2, "cos": 0, "tanh": 14, "erf": 5}[name]
    width = 1e-3 if name in ("sin", "cos") else peak / 2
    assert run(name, dtype, np.linspace(peak - width, peak + width, 100001)).max() == 1


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_of_every_size(name):
    # The floats that lie closest to a multiple of pi/2.
    hardest = {F32: math.ldexp(16367173, 72), F64: math.ldexp(6381956970095103, 797)}
    for dtype, angle in hardest.items():
        sizes = np.ldexp(1.2345678912345, np.arange(np.finfo(dtype.numpy).maxexp))
        assert_accurate(name, dtype, np.array([angle, 2 * angle, -angle, *sizes], dtype.numpy))


def integer_power(dtype):
    tensor = f"tensor<?x{dtype}, #graph.dims<N>>"
    return fusec.compile(
        f"func.func @main(%x: {tensor}, %y: {tensor}) -> {tensor} {{"
        f" %r = graph.pow %x, %y  func.return %r : {tensor} }}"
    )


@pytest.mark.parametrize("dtype", [each for each in dtypes.ALL if each.is_integer], ids=str)
def test_integer_powers_wrap(dtype):
    low, high = dtype.limits
    drawn = np.random.default_rng(0).integers(low, high, 12, dtype.numpy).tolist()
    values = [dtype.round(n) for n in (*range(-3, 9), low, high, high // 2 + 1, *drawn)]
    pairs = [(base, exponent) for base in values for exponent in values]
    expected = [
        dtype.round(pow(base, abs(exponent), 1 << 64)) if exponent >= 0 or abs(base) == 1 else 0
        for base, exponent in pairs
    ]
    assert integer_power(dtype)(*np.array(pairs, dtype.numpy).T.copy()).tolist() == expected
