"""Where NumPy raises, a jitted function raises a FusecError of the same kind."""

import pickle

import numpy as np
import pytest

import fusec
from fusec import jit
from fusec.dialects.errors import ERRORS

CLEAN = {"x": [1.0, 2, 3, 5], "i": [3, 0, 1, 2]}

# Each case is some statements, and the argument that makes them fail.
ON_VALUES = [
    ("np.histogram(x, 3)[0]", {"x": [1, 2, 3, np.nan]}),
    ("np.histogram(x, 3)[1]", {"x": [1, 2, 3, np.inf]}),
    ("np.histogram(x, 9)[0]", {"x": [1e17] * 4}),
    ("np.histogram(i, x)[0]", {"x": [1, 3, 2, 4]}),
    ("np.digitize(i, x)", {"x": [1, 3, 2, 4]}),
    ("i**i", {"i": [1, 2, -1, 0]}),
    ("_ = 2**i; x", {"i": [1, 2, -1, 0]}),
    ("j = i - 1; np.power(2, j, out=j, where=x != 2)", {"x": [1, 1, 1, 1]}),
    ("j = i - 1; (2 ** j[x != 2]).sum()", {"x": [1, 1, 1, 1]}),
    ("np.average(i, weights=x)", {"x": [1, -1, 2, -2]}),
    ("np.cov(i, fweights=x)", {"x": [1, 2, 3, 0.5]}),
    ("np.cov(i, aweights=x)", {"x": [1, 2, 3, -1]}),
    ("np.searchsorted(x, x, sorter=i * 0 + i.max())", {"i": [4, 4, 4, 4]}),
    ("np.nanargmax(x)", {"x": [np.nan] * 4}),
    ("np.unravel_index(i, (2, 2))[0]", {"i": [0, 1, 4, 2]}),
    ("_ = int(x[0]); x", {"x": [np.nan] * 4}),
    ("_ = int(x[0]); x", {"x": [np.inf] * 4}),
    ("i[0] = x[1]; i", {"x": [np.nan] * 4}),
    ("i[:2] = [0, x[1]]; i", {"x": [2.0**63] * 4}),
    ("k = i.astype(np.int8); k[0] = i.sum(); k", {"i": [125, 1, 1, 1]}),
    ("k = i.astype(np.uint8); k[0] = float(x[0]); k", {"x": [-1] * 4}),
    ("x[x > 4].max()", {"x": [1, 2, 3, 4]}),
    ("x[i][1:]", {"i": [4, 0, 0, 0]}),
    ("_ = x[:, None][i[0]]; x", {"i": [4, 0, 0, 0]}),
    ("_ = x[i]; x", {"i": [0, -5, 0, 0]}),
    ("np.where(False, x[i], x)", {"i": [0, 0, 0, 1 << 62]}),
    ("y = x * 2; y[i] = 0; x", {"i": [0, 0, 0, 4]}),
    ("_ = x[i.astype(np.uint8)]; x", {"i": [0, 0, 0, -1]}),
    # The first error is raised, although the second needs no reduction to wait for.
    ("np.average(x, weights=x - x.min()) + x[i]", {"x": [1, 1, 1, 1], "i": [9] * 4}),
]
ON_SHAPES = """
x + x[:2] | x.sum(1) | x.reshape(3, -1) | x.reshape(3) | x @ x[:2] | np.stack([x, x[:2]])
x[4] | x[[0, -5]] | x[0, 0] | x[x] | x[1.0] | x[:, None][i[:2], i[:3]]
x[np.array([True, False])]
x[np.arange(5)][:2] | np.take(x, x) | np.take_along_axis(x[None], i, 1) | np.squeeze(x, 0)
i[0] = np.nan; i | i[0] = 1e30; i | i.astype("i1") + 300 | i[0] = x[:1]; i | i += x; i
x.astype(int, casting="safe") | np.broadcast_to(x, (2, 4))[0] = 1; x | x.fill(x)
k = i.astype("i1"); k[:2] = [1, 300]; k | k = i.astype("i1"); k[x > 1] = 300.0; k
x.max(where=x > 1) | x.sum(where=i) | x[:0].max() | np.select([x], [x])
np.copyto(i, x, where=x > 1)
np.concatenate([x, x], dtype=int) | np.asarray(x, "f4", copy=False)
x[None].sum(0, out=np.zeros((2, 4)))
np.average(x[None], 0, x) | np.histogram(x, 2, (0, np.inf))
np.block([[x], x]) | np.diag(x[None, :, None])
np.zeros(True) | x.reshape(True, -1) | x[None].sum(True) | x[None].argmax(True) | np.pad(x, True)
np.zeros(2.0) | x.reshape(2.0, -1) | np.tile(x, None) | np.diff(x, None) | np.stack([x, x], 1.0)
x < 10**400 | (x > 1) < 2**64
"""


def function_of(statements):
    *steps, result = statements.split("; ")
    scope = {"np": np}
    exec(f"def f(x, i, total):\n total += 1\n {'; '.join([*steps, f'return {result}'])}", scope)
    return scope["f"]


def arguments(**changed):
    given = CLEAN | changed
    return np.array(given["x"], float), np.array(given["i"]), np.zeros(3)


def error_of(function, *args):
    """The call must raise a FusecError of NumPy's kind, and leave the arrays as NumPy does."""
    theirs = [x.copy() for x in args]
    with pytest.raises(tuple(ERRORS)) as numpys:
        function.__wrapped__(*theirs)
    standard = next(kind for kind in type(numpys.value).__mro__ if kind in ERRORS)
    with pytest.raises(standard) as raised:
        function(*args)
    assert isinstance(raised.value, fusec.FusecError)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), standard)
    for ours, wanted in zip(args, theirs, strict=True):
        np.testing.assert_array_equal(ours, wanted)
    return raised.value


def check_both_ways(statements, changed, **options):
    function = jit(function_of(statements), strict=True, **options)
    np.testing.assert_allclose(function(*arguments()), function.__wrapped__(*arguments()), 1e-13)
    assert error_of(function, *arguments(**changed)).place.startswith("<string>:3:")


@pytest.mark.parametrize(("statements", "changed"), ON_VALUES)
def test_errors_that_depend_on_values(statements, changed):
    check_both_ways(statements, changed)


@pytest.mark.parametrize("policy", ["profit", "all", "none"])
@pytest.mark.parametrize(("statements", "changed"), [ON_VALUES[6], ON_VALUES[-1]])
def test_checks_on_every_target_and_policy(statements, changed, target, policy):
    check_both_ways(statements, changed, target=target, policy=policy)


@pytest.mark.parametrize("statements", ON_SHAPES.strip().replace("\n", " | ").split(" | "))
def test_errors_that_tracing_finds(statements):
    error_of(jit(function_of(statements)), *arguments())


def test_a_number_is_checked_on_every_call():
    @jit
    def store(k, value):
        k[0] = value

    k = np.zeros(2, np.int8)
    store(k, -128.5)
    for value, error in ((128.0, OverflowError), (np.nan, ValueError)):
        with pytest.raises(error):
            store(k, value)
    assert k.tolist() == [-128, 0]


@pytest.mark.parametrize("dtype", ["u1", "i8", "u8"])
def test_an_integer_of_any_size_may_be_compared(dtype):
    def compare(a, n):
        return a < n, np.less_equal(n, a), a == n, a != 2**70

    jitted, a = jit(compare, strict=True), np.array([0, 3, np.iinfo(dtype).max], dtype)
    for n in (3, -1, 256, 2**63, 2**64 - 1, 2**64, 2**64 + 1, -(2**63) - 1, -(10**400)):
        np.testing.assert_array_equal(jitted(a, n), compare(a, n), strict=True)


@pytest.mark.parametrize("target", ["cpu", "numba"])
@pytest.mark.parametrize(
    ("ufunc", "dtype", "values"),
    [
        (np.add, "f4", 2**-24 + 2**-50),
        (np.subtract, "f2", np.float32([-(2**-11) - 2**-23, 7e4, -1])),
        (np.multiply, "f4", [1 + 2**-24 + 2**-50, 1e-46, 1e40]),
        (np.add, "u1", 0.6),
        (np.subtract, "u1", 1000),
        (np.maximum, "i1", np.array([300, 1, 2])),
        (np.add, "?", np.array([-1, 1, 2])),
    ],
)
def test_ufunc_at_combines_in_the_wider_type(ufunc, dtype, values, target):
    def update(a, at, values):
        listed, sliced, lines = a.copy(), a.copy(), np.stack([a, a, a])
        ufunc.at(listed, at, values)
        ufunc.at(sliced, slice(None), values)
        ufunc.at(lines, (np.arange(3), at), values)
        return listed, sliced, lines

    given = np.array([1, 60000 if dtype == "f2" else 100, 3], dtype), np.array([0, 1, 1]), values
    actual = jit(update, strict=True, target=target)(*given)
    for ours, theirs in zip(actual, update(*given), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("target", ["cpu", "numba"])
def test_a_result_for_which_there_is_no_memory(target):
    outer = jit(lambda x: x[:, None] + x)
    with pytest.raises(MemoryError, match=r":\d+:\d+: .* too large") as raised:
        fusec.compile(outer.ir(x := np.broadcast_to(1.0, 3 << 21)), target=target)(x)
    assert isinstance(raised.value, fusec.FusecError)


def test_one_bad_element_among_many_on_every_thread():
    power, exponents = jit(lambda a, b: a**b), np.ones(100_003, int)
    assert len(power.explain(exponents, exponents).kernels) == 1
    for position in (0, 50_001, -1):
        exponents[position] = -1
        error_of(power, exponents, exponents)
        exponents[position] = 1
        assert (power(exponents, exponents) == 1).all()


@pytest.mark.parametrize("policy", ["profit", "none"])
def test_a_check_in_ir_text(policy, target):
    compiled = fusec.compile(
        """func.func @main(%x: tensor<?xf32, #graph.dims<N>>) {
          %doubled = graph.add %x, %x
          graph.assign %x, %doubled
          %bad = graph.is_inf %doubled
          %0 = graph.check %bad {message = "too large", error = "OverflowError"}
          func.return
        }""",
        policy=policy,
        target=target,
    )
    for run in (compiled, compiled.reference):
        x = np.array([1, 1e38], np.float32)
        run(x)
        with pytest.raises(OverflowError, match=r":5:\d+: too large"):
            run(x)
        assert x[0] == 2
