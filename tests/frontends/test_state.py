"""Programs that keep state, run several times jitted and not. The histories must be the same."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import scipy.stats

import fusec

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


@pytest.mark.parametrize(
    "history",
    [
        *(bound_method, class_attribute, inherited_attribute, closed_over_store),
        *(two_names_for_one_thing, dict_subclass, state_keyed_by_object, copies_and_types),
        caught_exception,
    ],
)
def test_history(history):
    np.testing.assert_equal(history(fusec.jit), history(lambda function: function))


def test_state_that_cannot_be_followed_is_refused():
    steps, queue = iter([1.0, 2.0]), collections.deque([1.0, 2.0])
    with pytest.raises(fusec.FusecError, match="iterator"):
        fusec.jit(lambda x: x * next(steps))(X)
    with pytest.raises(fusec.FusecError, match="changes something that it reads"):
        fusec.jit(lambda x: x * queue.popleft())(X)
    with pytest.raises(fusec.FusecError, match="random numbers"):
        fusec.jit(lambda x: x + scipy.stats.norm.rvs(size=4))(X)
    with pytest.raises(fusec.FusecError, match="cannot return or store a deque"):
        fusec.jit(lambda x: collections.deque([x * 2]))(X)
