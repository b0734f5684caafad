"""Random programs of loops, branches, updates and sizes from data, checked against NumPy.

A program is drawn as a Python function over a small set of operations. It runs once on `Graph`,
which builds IR, and once on `Plain`, which is NumPy and shares no code with fusec. Values are
small integers, so the results must be equal exactly.
"""

import random

import numpy as np
from drawing import UNCUT, described
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

import fusec
from fusec.dialects.dtypes import F32, I32, I64
from fusec.dialects.graph import elementwise, flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import Flip, MatMul
from fusec.dialects.graph.movement import Concat, Gather, UpdateSlice
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.index import variable
from fusec.dialects.tensors import Spec, tensor_type
from fusec.pipelines import Fuse

MODULUS = 61
UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}


class Plain:
    def wrap(self, x):
        return np.mod(x, x.dtype.type(MODULUS))

    def rows(self, x, start, count):
        return x[start : start + count]

    def put(self, x, start, part):
        x = x.copy()
        x[tuple(slice(at, at + n) for at, n in zip(start, part.shape, strict=True))] = part
        return x

    def part(self, x, start, size):
        return x[tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))]

    def scatter(self, x, rows, at, combine):
        x = x.copy()
        for row, position in zip(rows, at, strict=True):
            x[position] = row if combine == "replace" else UFUNCS[combine](x[position], row)
        return x

    def positions(self, x, limit):
        return x[:, 0].astype(np.int64) % (2 * limit) - limit

    def gather(self, x, at):
        return x[at]

    def sum(self, x, axis):
        return x.sum(axis, x.dtype, keepdims=True)

    def cumsum(self, x, axis):
        return x.cumsum(axis, x.dtype)

    def count(self, x, limit):
        return int(self.wrap(x).sum()) % limit

    def is_odd(self, x):
        return self.count(x, 2) == 1

    def concat(self, a, b):
        return np.concatenate([a, b])

    def matmul(self, a, b):
        return a @ b

    def flip(self, x):
        return x[::-1]

    def barrier(self, x):
        return x

    def number(self, value, like):
        return np.full((1, 1), value, like.dtype)

    def for_loop(self, count, states, body):
        for step in range(count):
            states = body(step, *states)
        return list(states)

    def until(self, limit, states, body):
        return self.for_loop(limit, states, lambda _, *given: body(*given))

    def branch(self, condition, then, other):
        return then() if condition else other()


class Graph:
    def __init__(self, builder):
        self.builder = builder

    def wrap(self, x):
        return x.cast(I32).apply(elementwise.Remainder, MODULUS).cast(x.dtype)

    def rows(self, x, start, count):
        return x.slice([start, 0], [count, x.shape[1]])

    def put(self, x, start, part):
        return x.apply(UpdateSlice, part, start=tuple(start))

    def part(self, x, start, size):
        return x.slice(start, size)

    def scatter(self, x, rows, at, combine):
        return x.apply(Scatter, rows, at, combine=combine)

    def positions(self, x, limit):
        column = x.slice([0, 0], [x.shape[0], 1]).reshape(x.shape[:1])
        return column.cast(I64).apply(elementwise.Remainder, 2 * limit) - limit

    def gather(self, x, at):
        return x.apply(Gather, at)

    def sum(self, x, axis):
        return x.sum([axis], keepdims=True)

    def cumsum(self, x, axis):
        return x.apply(CumSum, axis=axis)

    def _count(self, x, limit):
        return self.wrap(x).cast(I64).sum([0, 1]).apply(elementwise.Remainder, limit)

    def count(self, x, limit):
        return flow.size_from(self._count(x, limit))

    def is_odd(self, x):
        return self._count(x, 2).equals(1)

    def concat(self, a, b):
        return a.apply(Concat, b)

    def matmul(self, a, b):
        return a.apply(MatMul, b)

    def flip(self, x):
        return x.apply(Flip, axes=(0,))

    def barrier(self, x):
        return x.apply(Barrier)

    def number(self, value, like):
        return self.builder.fill(value, like.dtype, (1, 1))

    def for_loop(self, count, states, body):
        return flow.for_loop(self.builder, count, states, body)

    def until(self, limit, states, body):
        start = self.builder.fill(0, I64)
        return flow.while_loop(
            self.builder,
            [start, *states],
            lambda step, *_: step < limit,
            lambda step, *given: [step + 1, *body(*given)],
        )[1:]

    def branch(self, condition, then, other):
        return flow.branch(self.builder, condition, then, other)


class Program:
    """A program. `whole` values have the arguments' shape, and `loose` ones 0 or more rows."""

    def __init__(self, seed, skipped=()):
        self.skipped = skipped
        self.seed, drawn = seed, random.Random(f"{seed} types")
        self.dtype = drawn.choice([F32, F32, I32])
        self.shape = drawn.choice([4, 5, 9, 40]), drawn.choice([1, 3, 16, 70])
        self.is_symbolic = drawn.random() < 0.5
        self.assigned = [n for n in range(3) if drawn.random() < 0.4]
        self.orders = [drawn.choice("CCF") for _ in range(3)]

    def arguments(self):
        values = np.random.default_rng(self.seed).integers(0, MODULUS, (3, *self.shape))
        return [
            np.array(x, self.dtype.numpy, order=o) for x, o in zip(values, self.orders, strict=True)
        ]

    def module(self):
        rows = variable("N") if self.is_symbolic else self.shape[0]
        block = Block(arg_types=[tensor_type(Spec((rows, self.shape[1]), self.dtype))] * 3)
        builder = GraphBuilder(block.add_op)
        arguments = [Tensor(builder, x) for x in block.args]
        stores, results = self._run(Graph(builder), arguments)
        for position in self.assigned:
            builder.results(Assign, arguments[position], stores[position])
        block.add_op(ReturnOp(*(x.value for x in results)))
        types = block.arg_types, [x.value.type for x in results]
        return ModuleOp([FuncOp("main", types, Region(block))])

    def expected(self):
        """Returns the results, and then the arguments as the call leaves them."""
        arguments = self.arguments()
        stores, results = self._run(Plain(), arguments)
        return [*results, *(stores[n] if n in self.assigned else arguments[n] for n in range(3))]

    def check(self, compile):
        arguments = self.arguments()
        results = compile(self.module())(*arguments)
        for given, expected in zip([*results, *arguments], self.expected(), strict=True):
            np.testing.assert_array_equal(given, expected, strict=True)

    def _run(self, ops, arguments):
        whole, loose = _block(ops, f"{self.seed}", list(arguments), [], None, 0, self.skipped)
        drawn = random.Random(f"{self.seed} results")
        return whole[:3], [*drawn.sample(whole, 2), *loose[-2:]]


def check(seed, target="cpu", cuts=UNCUT):
    """Checks one program. Some are fused and printed first, as `fusec-opt` would do."""
    drawn = random.Random(f"{seed} options")
    policy, is_fused = drawn.choice(["profit", "profit", "all", "none"]), drawn.random() < 0.2

    def compile(module):
        if is_fused:
            Fuse(policy).apply(Context(), module)
        return fusec.compile(str(module), target, policy=policy)

    program = Program(seed, cuts.skipped)
    with described(f"seed {seed}, policy {policy}, fused first {is_fused}\n{program.module()}"):
        program.check(compile)


def _block(ops, key, whole, loose, row, depth, skipped=()):
    """Runs a block. Each statement has its own generator, so a body is the same at every step."""
    whole, loose = list(whole), list(loose)
    for number in range(random.Random(key).randint(1, 7 - 2 * depth)):
        if number not in skipped:
            _Statement(ops, f"{key}.{number}", whole, loose, row, depth).run()
    return whole, loose


class _Statement:
    def __init__(self, ops, key, whole, loose, row, depth):
        self.ops, self.key, self.whole, self.loose = ops, key, whole, loose
        self.row, self.depth, self.drawn = row, depth, random.Random(key)
        self.slot = self.drawn.randrange(len(whole))
        self.x, self.y = whole[self.slot], self.drawn.choice(whole)

    def run(self):
        kinds = [self.combine, self.put_row, self.put_row, self.put_within, self.swap, self.scatter]
        kinds += [self.prefix, self.prefix, self.many_puts]
        kinds += [self.use_loose] * (3 if self.loose else 0)
        kinds += [self.loop, self.loop, self.branch] * (self.depth < 2)
        if (result := self.drawn.choice(kinds)()) is not None:
            if self.drawn.random() < 0.25:
                self.whole.append(self.x)  # The old value is still needed.
            self.whole[self.slot] = result

    def _row(self):
        fixed = self.drawn.randrange(4)
        return fixed if self.drawn.random() < 0.3 or self.row is None else self.row

    def combine(self):
        ops, x, y = self.ops, self.x, self.y
        choices = [
            lambda: ops.wrap(x + y * 3),
            lambda: ops.wrap(x + ops.sum(y, 0)),
            lambda: ops.wrap(ops.matmul(ops.wrap(ops.matmul(x, y.transpose([1, 0]))), y)),
            lambda: ops.flip(y),
            lambda: ops.barrier(y),
            lambda: y,
            lambda: ops.gather(y, ops.positions(x, 4)),
            lambda: ops.wrap(x + ops.number(self._row(), x)),
        ]
        return self.drawn.choice(choices)()

    def put_row(self):
        part = self.ops.rows(self.y, self._row(), 1)
        part = part if self.drawn.random() < 0.5 else self.ops.wrap(part + 1)
        return self.ops.put(self.x, [self._row(), 0], part)

    def many_puts(self):
        for _ in range(self.drawn.choice([2, 10])):
            self.y = self.x = self.put_row()
        return self.x

    def put_within(self):
        """Updates a transposed slice, and then puts it back."""
        ops, columns = self.ops, self.x.shape[1]
        window = ops.rows(self.x, 1, 3).transpose([1, 0])
        changed = ops.put(window, [columns - 1, 1], ops.part(self.y, [0, 0], [1, 1]))
        return ops.put(self.x, [1, 0], changed.transpose([1, 0]))

    def swap(self):
        ops, first, second = self.ops, self._row(), self._row()
        a, b = ops.rows(self.x, first, 1), ops.rows(self.x, second, 1)
        return ops.put(ops.put(self.x, [first, 0], b), [second, 0], a)

    def scatter(self):
        rows = self.drawn.choice([self.y, self.ops.rows(self.y, 1, 2), *self.loose[-1:]])
        combine = self.drawn.choice(["replace", "replace", *UFUNCS])
        updated = self.ops.scatter(self.x, rows, self.ops.positions(rows, 4), combine)
        return self.ops.wrap(updated) if combine == "add" else updated

    def prefix(self):
        count = self.ops.count(self.x, self.drawn.choice([1, 2, 5]))
        if self.row is not None and self.drawn.random() < 0.5:
            count = self.row
        self.loose.append(self.ops.rows(self.y, 0, count))

    def use_loose(self):
        ops, x, z = self.ops, self.x, self.drawn.choice(self.loose)
        transposed = z.transpose([1, 0])
        wholes = [
            lambda: x + ops.sum(z, 0),
            lambda: x + ops.sum(ops.sum(z, 0), 1),
            lambda: x + ops.sum(ops.wrap(z * ops.sum(z, 1)), 0),
            lambda: ops.matmul(x, ops.wrap(ops.matmul(transposed, z))),
            lambda: ops.matmul(ops.wrap(ops.matmul(x, transposed)), z),
            lambda: x + ops.rows(ops.concat(z, self.y), 0, 1),
        ]
        looses = [
            lambda: z + ops.sum(z, 0),
            lambda: z + ops.sum(z, 1),
            lambda: ops.cumsum(z, self.drawn.randrange(2)),
            lambda: ops.concat(z, ops.rows(x, 0, 1)),
            lambda: ops.concat(z, self.drawn.choice(self.loose)),
            lambda: ops.gather(x, ops.positions(z, 4)),
            lambda: ops.flip(z),
        ]
        if self.drawn.random() < 0.5:
            return ops.wrap(self.drawn.choice(wholes)())
        self.loose.append(ops.wrap(self.drawn.choice(looses)()))
        return None

    def _body(self, key, slots, carries_loose):
        def body(row, *states):
            whole = list(self.whole)
            for slot, state in zip(slots, states, strict=False):
                whole[slot] = state
            loose = [*self.loose[:-1], states[-1]] if carries_loose else self.loose
            whole, grown = _block(self.ops, key, whole, loose, row, self.depth + 1)
            passed = [whole[slot] for slot in slots]
            if random.Random(f"{key} order").random() < 0.3:
                passed.reverse()
            if carries_loose and len(grown) == len(loose):
                grown.append(self.ops.concat(states[-1], self.ops.rows(whole[0], 0, 1)))
            return passed + grown[-1:] * carries_loose

        return body

    def _carry(self, run):
        slots = self.drawn.sample(range(len(self.whole)), self.drawn.randint(1, 3))
        carries_loose = bool(self.loose) and self.drawn.random() < 0.5
        states = [self.whole[slot] for slot in slots] + self.loose[-1:] * carries_loose
        results = run(states, lambda tag: self._body(f"{self.key}{tag}", slots, carries_loose))
        for slot, result in zip(slots, results, strict=False):
            self.whole[slot] = result
        self.loose += results[len(slots) :]

    def loop(self):
        ops, kind = self.ops, self.drawn.randrange(4)
        if kind == 0:
            return self._carry(
                lambda states, body: ops.until(2, states, lambda *x: body("/")(self.row, *x))
            )
        count = [self.drawn.randrange(4), ops.count(self.y, 4), 4][kind - 1]
        return self._carry(lambda states, body: ops.for_loop(count, states, body("/")))

    def branch(self):
        def run(states, body):
            then, other = (lambda tag=tag: body(tag)(self.row, *states) for tag in "?:")
            plain = (lambda: states) if self.drawn.random() < 0.3 else other
            return self.ops.branch(self.ops.is_odd(self.y), then, plain)

        return self._carry(run)
