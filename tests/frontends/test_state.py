"""Programs that keep state, run several times jitted and not. The histories must be the same."""

import abc
import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import io
import logging
import os
import sys
import threading
import time
import types
import warnings
import weakref
from operator import getitem
from unittest import mock

import numpy as np
import pytest
import random_python
import scipy.sparse

import fusec
from fusec.api import jit as jit_module
from fusec.collector import paused_collector

X = np.arange(4.0)


class Settings:
    steps = 0


class Base:
    gain = 1.0

    def apply(self, x):
        return np.asarray(x) * self.gain


class Layer(Base):
    def __init__(self):
        self._weight, self.calls = X, 0

    @property
    def weight(self):
        return self._weight

    @weight.setter
    def weight(self, value):
        self._weight = np.clip(value, 0, 3)

    def apply(self, x):
        self.calls, self.rows = self.calls + 1, len(x)
        self.weight = self.weight * 2
        return super().apply(x).sum() + vars(self)["_weight"]


class Attributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@dataclasses.dataclass(frozen=True)
class State:
    weight: np.ndarray
    rate: float


def bound_method(jit):
    apply = jit((layer := Layer()).apply)
    return [(apply(np.ones(rows)), layer.calls, layer.rows) for rows in (20, 30, 30)]


def class_attribute(jit):
    def step(x):
        Settings.steps += 1
        return x * Settings.steps

    Settings.steps, step = 0, jit(step)
    return [step(X), step(X), Settings.steps]


def inherited_attribute(jit):
    class Parent:
        class Inner:
            k = 1

    class Child(Parent):
        pass

    scale = jit(lambda x: x * Child.Inner.k)
    first, Parent.Inner.k = scale(X), 2
    return first, scale(X)


def closed_over_store(jit):
    schedule = {}

    def step(x, epoch):
        schedule["rate"] = 0.1 / epoch
        return x * 2

    step = jit(step)
    return [(step(X, epoch), schedule["rate"]) for epoch in (1, 2, 5)]


def two_names_for_one_thing(jit):
    def bump(a, b):
        a["k"] = a["k"] + 1
        return b["k"] * 2

    bump, shared, same = jit(bump), {"k": X}, jit(lambda a, b: a * 2 if a is b else a - b)
    return bump({"k": X}, {"k": X + 0}), bump(shared, shared), same(X, X + 1), same(X, X)


def dict_subclass(jit):
    def update(p):
        p.weight = p["weight"] + p.bias

    update, p = jit(update), Attributes(weight=X, bias=X + 1)
    update(p), update(p)
    return dict(p)


def state_keyed_by_object(jit):
    def step(layers, by_object, by_id):
        for layer in layers:
            by_object[layer] = by_object[layer] + layer.weight
            by_id[id(layer)] = by_id[id(layer)] * 2

    step, layers = jit(step), [Layer(), Layer()]
    by_object, by_id = dict.fromkeys(layers, X), {id(layer): X + 1 for layer in layers}
    step(layers, by_object, by_id), step(layers[::-1], by_object, by_id)
    return [*by_object.values(), *by_id.values()]


def copies_and_types(jit):
    def step(state, tree):
        tree = copy.deepcopy(tree)
        tree["a"][0] += 1
        doubled = {k: v[0] * 2 if type(v[0]) is np.ndarray else v for k, v in tree.items()}
        return vars(dataclasses.replace(state, weight=state.weight * state.rate)), doubled

    step, tree = jit(step), {"a": [X + 0]}
    return step(State(X, 0.5), tree), step(State(X + 1, 3.0), tree), tree


def caught_exception(jit):
    def divide(x, k):
        try:
            return x * (1 / k)
        except ZeroDivisionError:
            return x * 0

    divide = jit(divide)
    return divide(X, 0.0), divide(X, 2.0)


def twice(function, change, *more):
    first = function(X, *more)
    change()
    return first, function(X, *more)


def optional_arguments(jit):
    def f(x, k):
        return x + (k is None) + 2 * isinstance(k, int) + 4 * np.isscalar(k) + 8 * (type(k) is str)

    f, nested = jit(f), jit(lambda x, tree: f(x, tree["k"][0]))
    return [(f(X, k), nested(X, {"k": [k]})) for k in (X + 1, None, 1, 0.5, "auto", X + 1, True)]


def attributes_through_the_class(jit):
    class Child(Base):
        def f(self, x):
            return x * type(self).gain + self.__class__.gain + super().gain

    return twice(jit(Child().f), lambda: setattr(Child, "gain", 3.0))


def thread_local(jit):
    mode, results = threading.local(), []
    mode.training = True
    f = jit(lambda x: x * 2 if getattr(mode, "training", None) else x)
    results += twice(f, lambda: None)
    thread = threading.Thread(target=lambda: results.append(f(X)))
    thread.start(), thread.join()
    return results


def arrays_of_a_librarys_object(jit):
    matrix = scipy.sparse.csr_array(np.eye(4))

    def f(x, matrix):
        matrix.data *= 2
        return x * matrix.data

    return twice(jit(f), lambda: matrix.data.fill(7), matrix), matrix.data


def environment(jit):
    with mock.patch.dict(os.environ, FUSEC_TEST_RATE="2"):
        f = jit(lambda x: x * float(os.environ["FUSEC_TEST_RATE"]))
        return twice(f, lambda: os.environ.update(FUSEC_TEST_RATE="3"))


def cached_function(jit):
    settings = functools.cache(lambda n: types.SimpleNamespace(rate=n))
    return twice(jit(lambda x: x * settings(len(x)).rate), lambda: setattr(settings(4), "rate", 3))


def counters(jit):
    state, calls, recent = {"t": 0.0}, [], collections.deque([1.0, 2.0], 3)

    def step(x):
        state["t"] += 0.25
        step.calls = getattr(step, "calls", 0) + 1
        calls.append(None)
        recent.append(recent.popleft() + len(calls))

    jitted = jit(step)
    return [(jitted(X), state["t"], step.calls, len(calls), [*recent]) for _ in range(4)]


def reads_after_writes(jit):
    weight = np.zeros(4)

    class Total:
        @functools.cached_property
        def norm(self):
            return weight.sum()

        def __getattr__(self, name):
            return weight * len(name)

    def f(x):
        weight[...] = x
        return Total().norm + Total().abc

    f = jit(f)
    return f(X), f(X * 10)


def a_guard_runs_no_property(jit):
    class Lazy:
        @functools.cached_property
        def table(self):
            return X * self.k

    def f(x, lazy):
        lazy.k = 2.0
        return x + lazy.table

    ready, fresh, f = Lazy(), Lazy(), jit(f)
    ready.table, fresh.k = X + 1, 5.0
    return f(X, ready), f(X, fresh)


def module_and_its_globals(jit):
    module = types.ModuleType("counter")
    exec("n = 0\ndef bump():\n    global n\n    n += 1", vars(module))
    f = jit(lambda x: (module.bump(), x * module.n)[1])
    return f(X), f(X), module.n


def cycles_and_depth(jit):
    def f(x, nested):
        parent, child, deep = types.SimpleNamespace(), [], x * 2
        parent.child, parent.y = child, x + 1
        child.append(parent)
        for _ in range(3000):
            nested, deep = nested[0], [deep]
        return parent, nested + 1, deep

    nested = functools.reduce(lambda inner, _: [inner], range(3000), X)
    parent, leaf, deep = jit(f)(X, nested)
    return parent.child[0] is parent, parent.y, leaf, functools.reduce(getitem, [0] * 3000, deep)


def containers_and_closures_that_it_made(jit):
    def f(x):
        y = x * 2
        return collections.deque([y], 2), collections.defaultdict(lambda: y), lambda k: y * k

    f = jit(f)
    return [(list(a), a.maxlen, b["k"], c(3)) for a, b, c in (f(X), f(X + 1))]


def sequences_that_are_proxies(jit):
    def f(x, items, index):
        mine = alias = [x]
        mine += items
        match items:
            case [first, *_]:
                return np.stack([*alias, first] + items), np.outer(x, x)[index], items == [*items]  # noqa: RUF005

    return jit(f)(X, [X + 1], collections.namedtuple("Index", "row column")(1, 2))


def decorated(jit):
    rate = {"k": 1.0}

    @functools.wraps(inner := np.errstate(all="ignore")(lambda x: rate["k"] / x))
    def wrapper(*args):
        return inner(*args)

    return twice(jit(wrapper), lambda: rate.update(k=3.0))


def identities_of_numbers(jit):
    default = 1e-3

    def f(x, k=default):
        return x + (k is default) + 2 * (k is np.nan) + 4 * (k in (None, np.nan))

    f = jit(f)
    return [f(X, *k) for k in ([], [2.0], [np.nan], [], [float("nan")], [np.nan])]


def keys_and_members(jit):
    f, counts = jit(lambda x, keys: np.stack([x * k for k in keys])), np.arange(3)
    keys = [{1: 0}, {1.0: 0}, {1}, {1.0}, {(1,): 0}, {(1.0,): 0}, {40, 8, 16, 24, 32, 64, 1, 100}]
    return [(y := f(counts, each), y.dtype) for each in keys]


def errors_of_unused_numbers(jit):
    def f(x, k):
        try:
            int(k), 1 / k
        except (ValueError, ZeroDivisionError):
            return x
        return x * 2

    f = jit(f)
    return [f(X, k) for k in (1.0, 0.0, float("nan"))]


def registered_subclass(jit):
    class Abstract(abc.ABC):  # noqa: B024
        pass

    f = jit(lambda x, layer: x * isinstance(layer, Abstract))
    return twice(f, lambda: Abstract.register(Layer), Layer())


def quiet_libraries(jit):
    layer, step, day = Layer(), datetime.timedelta(hours=1), datetime.date(2020, 1, 1)
    reference, logger = weakref.ref(layer), logging.getLogger("quiet")

    def f(x):
        logging.getLogger("quiet").debug("%s", x)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return x * step.total_seconds() + day.year + reference().calls

    logger.debug("The first message fills a cache, under a lock.")
    return twice(jit(f), lambda: setattr(layer, "calls", 5))


def work_before_a_bad_index(jit):
    def f(x, state, at):
        state["n"] += 1
        x += 1
        y = x[at]
        x += 10
        return y

    with pytest.raises(IndexError):
        jit(f)(x := X + 0, state := {"n": 0}, np.array([7]))
    return x, state


def seeded_generator(jit):
    f = jit(lambda x: x + np.random.Generator(np.random.SFC64(3)).random(4))
    return f(X), f(X + 1)


def printing(jit):
    def f(x, step):
        y = x + 1
        print("step", step, y, float(y.sum()), sep="|")
        y *= 2
        return y

    f = jit(f)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        return f(X, 1), f(X * 2, 2), text.getvalue()


@pytest.mark.parametrize(
    "history",
    [
        *(bound_method, class_attribute, inherited_attribute, closed_over_store),
        *(two_names_for_one_thing, dict_subclass, state_keyed_by_object, copies_and_types),
        *(caught_exception, optional_arguments, attributes_through_the_class, thread_local),
        *(arrays_of_a_librarys_object, environment, cached_function, counters, reads_after_writes),
        *(a_guard_runs_no_property, module_and_its_globals, cycles_and_depth, printing),
        *(decorated, identities_of_numbers, keys_and_members, errors_of_unused_numbers),
        *(registered_subclass, quiet_libraries, work_before_a_bad_index),
        *(containers_and_closures_that_it_made, sequences_that_are_proxies, seeded_generator),
    ],
)
def test_history(history):
    """`strict` shows that each of these reuses its traces."""
    strict = functools.partial(fusec.jit, strict=True)
    np.testing.assert_equal(history(strict), history(lambda function: function))


def test_a_trace_depends_only_on_what_it_read():
    def f(x, table, losses):
        losses += [x.sum()]
        return x * table["rate"] + len(losses) * bool(table)

    jitted, table, losses = fusec.jit(f), {"rate": 2.0, "log": sys.stdout}, []
    for step in range(1, 5):
        table[step] = object()
        np.testing.assert_equal(jitted(X, table, losses), X * 2 + step)
    assert len(jitted._variants) == 1


@pytest.mark.parametrize("has_break", [False, True])
def test_a_call_that_traces_keeps_nothing_of_its_arguments(has_break):
    def f(x, layer, tree):
        layer.me, tree["y"], tree["id"] = layer, x[1:] * layer.weight[1:], id(layer) + id(x)
        del layer.me
        return time.time() if has_break else x.reshape(2, 2)

    with paused_collector():
        arguments = X + 1, Layer(), {"x": X + 2}
        references = [*map(weakref.ref, (*arguments[:2], arguments[2]["x"]))]
        (jitted := fusec.jit(f))(*arguments)
        references.append(weakref.ref(arguments[2]["y"]))
        del arguments
        assert [reference() for reference in references] == [None] * 4
    assert jitted._variants


def test_many_short_axes_come_to_share_a_trace(monkeypatch):
    monkeypatch.setattr(jit_module, "MAX_SPECIALISED", 2)
    jitted = fusec.jit(lambda x: x - x.max(-1, keepdims=True))
    for width in range(20, 40):
        assert not jitted(np.ones((32, width))).any()
    assert len(jitted._variants) == 3


def test_running_out_of_traces_is_reported(monkeypatch):
    def f(x, k):
        return x if str(k) else -x

    monkeypatch.setattr(jit_module, "MAX_TRACES", 3)
    monkeypatch.setattr(jit_module, "RETRY_INTERVAL", 5)
    jitted, strict, line = fusec.jit(f), fusec.jit(f, strict=True), f.__code__.co_firstlineno + 1
    with pytest.warns(RuntimeWarning, match=f":{line}:.*3 traces") as warned:
        assert all(jitted(X, k) is X for k in range(7))
    assert len(warned) == 1
    assert f":{line}:" in jitted.explain(X, 99).breaks[0]
    before = list(jitted._variants)
    assert jitted(X, 7) is X and jitted._variants[1:] == before[:2]
    with pytest.raises(fusec.FusecError, match=f":{line}:.*3 traces"):
        [strict(X, k) for k in range(4)]


@pytest.mark.parametrize("seed", range(40))
def test_random_python(seed):
    random_python.check(seed)
