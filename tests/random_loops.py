"""Random nests of counted loops on windows of arrays, for the passes that batch loops.

The reference evaluator runs each program step by step as it was drawn, and again after the passes.
Values are small whole numbers, so the two must agree exactly.
"""

import random

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

import fusec
from fusec.dialects.dtypes import F64, I64
from fusec.dialects.function import Sizes, entry_function
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import Gather, UpdateSlice
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.index import maximum, variable
from fusec.dialects.tensors import Spec, tensor_type
from fusec.dialects.verify import verify
from fusec.transforms import remarks
from fusec.transforms.control.guards import GuardSizes
from fusec.transforms.loops.batching import BatchLoops
from fusec.transforms.loops.cleanup import SimplifyLoops
from fusec.transforms.simplify import Simplify

SIDE, MIDDLE, MODULUS = 64, 26, 13
ARRAYS, SCALARS = 3, 2


def _wrapped(x):
    return x.apply(ew.Remainder, MODULUS)


class _Scope:
    """The statements of one block, which change `values`: the arrays and then the scalars."""

    def __init__(self, key, counters, values):
        self.key, self.counters, self.values = key, counters, list(values)
        self.random, self.builder = random.Random(key), values[0].builder
        self.is_gentle = int(key.partition("/")[0]) % 3 > 0
        """If true, few statements depend on other steps, so that outer loops are batched too."""

    def run(self):
        kinds = [self.store] * 4 + [self.fold, self.search, self.last, self.branch, self.triangle]
        kinds = [*kinds, self.scatter] * bool(self.counters) + [self.loop] * 5 * (
            self.key.count("/") < 3
        )
        for number in range(
            self.random.choice([1, 1, 1, 2] if self.is_gentle else [1, 2, 3])
            if self.counters
            else 1
        ):
            self.random.choice(kinds or [self.loop])(f"{self.key}/{number}")
        return self.values

    def position(self, along=None):
        if along is None:
            along = self.random.choice([0, *self.counters, *self.counters[-1:]])
        slope = self.random.choice([1, 1, 1, 1, 2, -1, -2, 3])
        other = self.random.choice(self.counters) if self.random.random() < 0.1 else 0
        if self.random.random() < 0.1:
            along = self.random.choice(
                [along // 2, (along + 1) % variable("K"), maximum(along - 2, 0)]
            )
        return MIDDLE + slope * along + other + self.random.choice([0, 0, 0, 1, -1])

    def window(self, shape):
        start = [self.position(), self.position()]
        step = [self.random.choice([1, 1, 1, 2, -1]) if size != 1 else 1 for size in shape]
        return start, shape, step

    def read(self, shape):
        return self.values[self.random.choice([0, 1, *[2] * (30 if self.is_gentle else 4)])].slice(
            *self.window(shape)
        )

    def value(self, shape, depth=2):
        match self.random.randrange(10) if depth else 0:
            case 1 | 2:
                return _wrapped(self.value(shape, depth - 1) + self.value(shape, depth - 1) * 3)
            case 3:
                return self.builder.fill(self.position(), self.values[0].dtype, shape)
            case 4:
                left = self.value((shape[0], 2), depth - 1)
                return _wrapped(left.apply(MatMul, self.value((2, shape[1]), 0)))
            case 5:
                left = self.value((shape[0], 3), 0).reshape((shape[0], 3, 1))
                return _wrapped((left * self.value((3, shape[1]), 0)).sum([1]))
            case 6:
                at = self.value((1, shape[0]), 0).cast(I64).reshape(shape[:1])
                return self.value((3, shape[1]), 0).apply(Gather, at, clamp=True)
            case 7:
                return self.value(shape[::-1], depth - 1).transpose([1, 0]).apply(CumSum, axis=-1)
        return self.read(shape)

    def scalar(self):
        return self.value((1, 1)).reshape(())

    def _write(self, number, start, step, part):
        step = tuple(step) if set(step) != {1} else None
        self.values[number] = self.values[number].apply(
            UpdateSlice, part, start=tuple(start), step=step
        )

    def store(self, key):
        shape = self.random.choice([(1, 1), (1, 1), (1, 1), (1, 2), (2, 1), (2, 3)])
        shape = (1, 1) if self.is_gentle and len(self.counters) > 1 else shape
        start, _, step = window = self.window(shape)
        if self.is_gentle or self.random.random() < 0.6:
            start[:] = [self.position(x) for x in (*self.counters, 0)[:2]]
        number, part = self.random.randrange(2), self.value(shape)
        for _ in range(self.random.choice([0, 0, 1, 2])):
            self._write(number, start, step, _wrapped(self.values[number].slice(*window) + part))
            part = _wrapped(self.values[number].slice(*window) * 2 + self.value(shape, 0))
        self._write(number, start, step, part)

    def triangle(self, key):
        i, source = self.counters[-1], self.values[self.random.choice([0, 2, 2])]
        first, size = self.random.choice([(0, i + 1), (i, 8 - i), (i + 1, 7 - i)])
        row = source.slice([0, i], [3, 1]).transpose([1, 0])
        part = _wrapped(row.apply(MatMul, source.slice([0, first], [3, size])))
        if self.random.random() < 0.4:
            terms = self.values[2].slice([i, first], [1, size])
            part = _wrapped(terms.apply(MatMul, source.slice([4 + first, 0], [size, 3])))
            return self._write(0, [4 + i, 0], [1, 1], part)
        self._write(0, [4 + i, 4 + first], [1, 1], part)
        if self.random.random() < 0.5:
            self._write(0, [4 + first, 4 + i], [1, 1], part.transpose([1, 0]))

    def scatter(self, key):
        start = [self.position(self.counters[-1]), 0]
        row = self.values[1].slice(start, [1, 3]).reshape([3])
        at = self.scalar().cast(I64).apply(ew.Remainder, 3).reshape([1])
        row = row.apply(Scatter, self.scalar().reshape([1]), at)
        self._write(1, start, [1, 1], row.reshape([1, 3]))

    def fold(self, key):
        number = ARRAYS + self.random.randrange(SCALARS)
        old, combine = self.values[number], self.random.choice([ew.Add, ew.Sub, ew.Maximum])
        new = old.apply(combine, self.scalar())
        self.values[number] = (
            select(self.scalar() > 5, new, old) if self.random.random() < 0.3 else new
        )

    def search(self, key):
        x, (best, other) = self.scalar(), self.values[ARRAYS:]
        is_better = x > best if self.random.random() < 0.5 else best > x
        self.values[ARRAYS] = select(is_better, x, best)
        if self.random.random() < 0.5:
            self.values[ARRAYS + 1] = select(is_better, self.scalar(), other)

    def last(self, key):
        self.values[ARRAYS + self.random.randrange(SCALARS)] = self.scalar()

    def branch(self, key):
        condition = self.random.choice([self.scalar() > 5, self.random.choice(self.counters) - 1])
        arms = [lambda: _Scope(key, self.counters, self.values).run()]
        arms.append(
            self.random.choice(
                [lambda: self.values, lambda: _Scope(key + "b", self.counters, self.values).run()]
            )
        )
        self.values = flow.branch(self.builder, condition, *arms)

    def loop(self, key):
        counts = [1, 3, 4, variable("K"), variable("K"), variable("K") - 2]
        counts += [x for i in self.counters[-1:] for x in (i, variable("K") - i - 1)]
        self.values = flow.for_loop(
            self.builder,
            self.random.choice(counts),
            self.values,
            lambda i, *values: _Scope(key, [*self.counters, i], values).run(),
        )


class Nest:
    def __init__(self, seed):
        self.seed, self.dtype = seed, (I64, F64)[seed % 2]
        self.count = random.Random(seed).choice([1, 2, 4, 4, 7])

    def arguments(self):
        generator, dtype = np.random.default_rng(self.seed), self.dtype.numpy
        shapes = [(SIDE, SIDE)] * ARRAYS + [()] * SCALARS + [(self.count,)]
        return [np.asarray(generator.integers(0, MODULUS, shape), dtype) for shape in shapes]

    def module(self):
        shapes = [(SIDE, SIDE)] * ARRAYS + [()] * SCALARS + [(variable("K"),)]
        block = Block(arg_types=[tensor_type(Spec(shape, self.dtype)) for shape in shapes])
        builder = GraphBuilder(block.add_op)
        values = [Tensor(builder, x) for x in block.args[:-1]]
        results = [x.value for x in _Scope(str(self.seed), [], values).run()]
        block.add_op(ReturnOp(*results))
        types = block.arg_types, [x.type for x in results]
        return ModuleOp([FuncOp("main", types, Region(block))])

    def batched(self):
        """Returns the module after the passes, and what became of each loop."""
        module = self.module()
        if self.seed % 4 < 2:
            Sizes(entry_function(module)).set_hints({"K": self.count})
        with remarks.collect() as collected:
            for each in (GuardSizes(), Simplify(), SimplifyLoops(), BatchLoops()):
                each.apply(Context(), module)
        verify(module)
        return module, collected.loops

    def check(self, run):
        expected = fusec.compile(self.module()).reference(*self.arguments())
        for got, wanted in zip(run(*self.arguments()), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
