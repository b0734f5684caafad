"""What a jitted function takes, reaches and gives back."""

import collections
import dataclasses
import functools
import math
import pickle
import types

import numpy as np
import pytest
from support import assert_close, assert_same, check_exact

import fusec
from fusec.targets.cpu import engine

WEIGHTS = np.float32([1, 2, 3])
SCALE = 2.0
SETTINGS = types.SimpleNamespace(offsets={"low": [1.0, np.float32([1, 1, 1])]})
Pair = collections.namedtuple("Pair", "first second")


def scaled(x):
    return x * SCALE


@fusec.jit
def doubled(x):
    return x * 2


def test_nested_arguments_keywords_and_results(normal):
    def f(tree, *rest, scale=3, mode="add", **more):
        total = tree["a"][0] + tree["a"][1].second if mode == "add" else tree["b"]
        return {"total": [total * scale, None], "pair": Pair(rest[0] + more["k"], "text")}

    x, y = normal(4), normal(4)
    for options in ({}, {"scale": 0.5}, {"mode": "other"}, {}):
        arguments, options = [{"a": [x, Pair(0, y)], "b": y}, x], options | {"k": y}
        np.testing.assert_equal(fusec.jit(f)(*arguments, **options), f(*arguments, **options))
    assert type(fusec.jit(f)(*arguments, k=y)["pair"]) is Pair


def test_numbers_and_batch_sizes_do_not_recompile(normal):
    def update(x, rate, step):
        correction = math.sqrt(1 - 0.999**step) / float(step)
        return (
            x * np.float32(rate) * correction + x.sum(-1, keepdims=True) / len(x) if rate > 0 else x
        )

    jitted = fusec.jit(update)
    jitted(normal(40, 300), 0.1, 1)
    compiled = engine.compiled_count
    calls = [(normal(41 + step, 300), 0.1 / step, step) for step in range(1, 9)]
    results = [jitted(*call) for call in calls]
    assert (len(jitted._variants), engine.compiled_count) == (1, compiled)
    for call, result in zip(calls, results, strict=True):
        assert_close(result, update(*call))
    assert jitted(x := normal(40, 300), -1.0, 1) is x


def test_shape_logic_follows_each_new_shape(normal):
    def f(x, y):
        half = x.shape[0] // 2
        joined = np.concatenate([x[half:], x[:half]]) + y
        return joined.reshape(-1, 2) if len(x) % 2 == 0 else joined[::2] * x.size, x.shape

    jitted = fusec.jit(f)
    for rows, other in [(6, 6), (8, 8), (7, 7), (7, 1), (1, 1), (0, 0), (2, 2), (9, 9)]:
        x, y = normal(rows), normal(other)
        np.testing.assert_equal(jitted(x, y), f(x, y))


def test_globals_are_never_stale(monkeypatch):
    def f(x):
        return scaled(x) * (WEIGHTS * 2) + WEIGHTS.sum() + sum(SETTINGS.offsets["low"])

    jitted, x = fusec.jit(f), np.float32([1, 10, 100])
    changes = [
        lambda: monkeypatch.setitem(globals(), "WEIGHTS", np.float32([4, 5, 6])),
        lambda: WEIGHTS.fill(7),
        lambda: monkeypatch.setitem(globals(), "WEIGHTS", np.float64([1])),
        lambda: monkeypatch.setitem(globals(), "SCALE", 5),
        lambda: monkeypatch.setitem(globals(), "scaled", lambda x: -x),
        lambda: monkeypatch.setitem(SETTINGS.offsets, "low", [2.0]),
        lambda: SETTINGS.offsets["low"].append(3.0),
    ]
    for change in [lambda: None, *changes]:
        change()
        assert_same(jitted(x), f(x))


def test_closures_defaults_and_partials_are_never_stale():
    bias, default, bound = np.zeros(3), np.zeros(3), np.zeros(3)
    helper = functools.partial(lambda a, b: a + b.max(), b=bound)

    def f(x, extra=default):
        return helper(x + np.exp2(bias) + extra.sum())

    jitted, x = fusec.jit(f), np.ones(3)
    for array in (bias, default, bound, bias):
        array += 1
        assert_same(jitted(x), f(x))
    bias = np.ones((2, 3))
    assert_same(jitted(x), f(x))


def test_code_reached_through_a_class_is_never_stale():
    table = np.ones(3)

    class Base:
        gain = 1.0

        def apply(self, x):
            return x + table.sum()

    class Layer(Base):
        def apply(self, x):
            return super().apply(x) * Base.gain

    def f(x):
        return Layer().apply(x)

    jitted, x = fusec.jit(f), np.ones(3)
    for change in (lambda: None, lambda: table.fill(2), lambda: setattr(Base, "gain", 3.0)):
        change()
        assert_same(jitted(x), f(x))


@dataclasses.dataclass
class Optimizer:
    velocity: np.ndarray
    steps: int = 0

    @property
    def rate(self):
        return 1 / self.steps

    def step(self, state, gradient):
        self.steps += 1
        self.velocity = 0.5 * self.velocity + gradient
        state["weight"] -= self.rate * self.velocity
        state["last"] = gradient * 2

    jitted_step = fusec.jit(step)


def test_methods_and_stores_happen_on_every_call(normal):
    ours, theirs = Optimizer(np.zeros(5)), Optimizer(np.zeros(5))
    our_state, their_state = {"weight": (weight := np.zeros(5))}, {"weight": np.zeros(5)}
    for _ in range(4):
        gradient = normal(5, dtype=np.float64)
        ours.jitted_step(our_state, gradient)
        theirs.step(their_state, gradient)
        np.testing.assert_equal((vars(ours), our_state), (vars(theirs), their_state))
    assert our_state["weight"] is weight
    assert len(ours.jitted_step.explain(our_state, gradient).kernels) == 1


def test_views_and_writes_behave_as_in_numpy(normal):
    def f(x, out):
        row, flat = x[1], x.reshape(-1)
        before = row + 0
        flat[::2] *= 2
        x.T[0] = -1
        np.add(row, before, out=out)
        fresh = np.zeros((3, len(row)), x.dtype)
        fresh[1:, 1:] = x[:2, :-1]
        fresh[fresh < 0] = 0
        return row, fresh, fresh[0], out

    for source in (normal(4, 6), normal(6, 4).T):
        ours, theirs = ([source.copy("K"), np.zeros(6)] for _ in range(2))
        results = fusec.jit(f)(*ours)
        assert_same((*results, *ours), (*f(*theirs), *theirs))
        assert np.shares_memory(results[0], ours[0]) and np.shares_memory(*results[1:3])
        assert results[3] is ours[1]


def test_aliased_arguments_that_are_written(normal):
    def f(a, b):
        a += 1
        return b * 2

    jitted, x = fusec.jit(f), normal(8)
    assert_same(jitted(normal(8), x), x * 2)
    expected = (x + 1) * 2
    assert_same(jitted(x, x), expected)


def test_type_promotion_is_numpys():
    def f(small, single, number, scalar):
        return (
            small + 1,
            small * 1.5,
            single * number,
            single * scalar,
            small / small,
            small + single,
        )

    check_exact(f, np.uint8([250, 1]), np.float32([0.1, 3]), 0.1, np.float64(0.1))
    check_exact(lambda a, b: (a < b, a == 300, b > -1), np.int8([-1, 5]), np.uint64([2**63, 5]))
    with pytest.raises(fusec.FusecError, match="300 is out of bounds for uint8"):
        fusec.jit(lambda x, n: x + n)(np.uint8([1]), 300)


def test_isinstance_sees_arrays_and_numbers(normal):
    check_exact(
        lambda x, k: x * k if isinstance(x, np.ndarray) and isinstance(k, float) else x,
        normal(3),
        2.0,
    )


def test_jitted_functions_nest_and_pickle(normal):
    outer, x = fusec.jit(lambda x: doubled(x) + 1), normal(5)
    assert len(outer.explain(x).kernels) == 1
    assert_same(outer(x), x * 2 + 1)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert_same(pickle.loads(pickle.dumps(fusec.jit(scaled)))(x), x * SCALE)


def test_the_traced_graph_is_ir_that_compiles(normal):
    assert_same(fusec.compile(doubled.ir(x := normal(5, 3)))(x), x * 2)


def test_names_stay_text(normal):
    key = "\"]; __import__('os').abort() #{0}\n"
    jitted = fusec.jit(lambda tree: {key: tree[key] + 1})
    assert_same(jitted({key: (x := normal(3))})[key], x + 1)


REFUSED = {
    "numpy.packbits is not compiled": lambda x: np.packbits(x > 0),
    "numpy.fft.fft is not compiled": lambda x: np.fft.fft(x),
    "float\\(\\) needs the values": lambda x: math.ulp(x[0]),
    "do not broadcast": lambda x: x + x[1:],
    "index 9 is out of bounds": lambda x: x[9],
    "takes i1 or": lambda x: (x * 1j).max(),
    "ndarray.view is not supported": lambda x: x.view(np.int32),
}


@pytest.mark.parametrize("message", REFUSED)
def test_errors_point_at_the_users_line(normal, message):
    function = REFUSED[message]
    with pytest.raises(fusec.FusecError, match=message) as caught:
        fusec.jit(function, strict=True)(normal(4))
    assert caught.value.place.startswith(f"{__file__}:{function.__code__.co_firstlineno}:")


def test_the_users_own_exceptions_pass_through(normal):
    def f(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match=r"^mine$"):
        fusec.jit(f)(normal(3))


def test_divmod_takes_a_size_on_its_right():
    jitted = fusec.jit(lambda x: x + divmod(700, len(x))[1], strict=True)
    for n in 200, 300:
        assert_same(jitted(np.zeros(n)), np.full(n, 100.0))
