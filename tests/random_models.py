"""Draws random graphs of matrix products and convolutions, and checks them against NumPy.

The oracle evaluates the graph as it was drawn, op by op, with its products in float64.
"""

import math
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from drawing import UNCUT, Drawing, described
from guard_pages import guarded, guarded_buffers
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

import fusec
from fusec.api.compiled import as_tuple
from fusec.dialects.dtypes import BF16, F16, F32, F64, I8, I32, I64
from fusec.dialects.function import substitute_sizes
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.dialects.graph.composites import Flip, MatMul, Mean, Var
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Concat, Gather, Pad
from fusec.dialects.graph.parameters import parameter
from fusec.dialects.graph.reductions import CumSum, Max, Sum
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import evaluate, product, variable
from fusec.dialects.nn.activations import Relu
from fusec.dialects.nn.channels import BatchNorm
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.nn.norms import LayerNorm
from fusec.dialects.nn.pools import AvgPool, MaxPool
from fusec.dialects.nn.softmax import Softmax
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.programs.executable import concrete_copy
from fusec.transforms.reference import evaluate_concrete

WIDTHS = [1, 2, 3, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 33, 40, 64, 65, 100, 130, 300]
LARGEST = {"N": 3, "S": 150, "T": 70, "H": 19, "W": 22}
MOST_ELEMENTS = 400_000
TOLERANCES = {F64: 1e-10, F32: 2e-4, F16: 3e-2, BF16: 2e-1}
"""The errors allowed, as shares of the largest element. Layers magnify the rounding of folds."""


def largest(size):
    return evaluate(size, LARGEST)


class Model(Drawing):
    def __init__(self, seed, cuts=UNCUT):
        super().__init__(seed, cuts)
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick([F32] * 10 + [F64, F64, F16, BF16, I32, I32, I64])
        self.block = Block()
        self.builder = GraphBuilder(self.block.add_op)
        self.arguments, self.weight_count = [], 0
        self.constant_share = self.pick([0, 0.7, 1, 1])
        self.is_image = self.chance(0.45)
        self.values = [self.argument(self.first_shape(), 1)]
        layers = [self.conv] * 4 + [self.deconv, self.dense] if self.is_image else []
        layers = layers or [self.dense] * 3 + [
            self.gram,
            self.attention,
            self.from_left,
            self.einsum,
        ]
        others = [self.affine, self.activation, self.combine, self.combine, self.reduce]
        others += [self.view, self.move, self.pool if self.is_image else self.normalize]
        for step, is_taken in enumerate(self.steps(self.random.randrange(2, 10))):
            if is_taken:
                self.grow(layers if not step or self.chance(0.35) else others)
        if self.chance(0.15):
            self.assign(self.pick(self.values))
        results = [self.values[-1], *self.random.sample(self.values, self.pick([0, 0, 1]))]
        results += [x for x in self.values[1:-1] if not x.value.uses]
        self.block.add_op(ReturnOp(*(x.value for x in results)))
        types = self.block.arg_types, [x.value.type for x in results]
        self.function = FuncOp("main", types, Region(self.block))
        self.module = ModuleOp([self.function])

    def size(self, name, *numbers):
        return variable(name) if self.chance(0.5) else self.length(numbers)

    def first_shape(self):
        batch = self.size("N", 1, 1, 2)
        if not self.is_image:
            leading = self.pick([(), (), (batch,), (batch,), (batch, 2)])
            return (*leading, self.size("S", 1, 3, 5, 13, 49, 150, 290), self.length(WIDTHS))
        space = self.size("H", 1, 4, 7, 14, 23), self.size("W", 2, 5, 16, 21)
        space = self.pick([space] * 6 + [space[:1], (3, *space)])
        return (batch, self.length([1, 3, 4, 8, 16, 17, 32, 33, 40, 64, 64]), *space)

    def data(self, shape, scale, dtype):
        if not dtype.is_float:
            return self.rng.integers(-128, 128, shape).astype(dtype.numpy)
        return np.asarray(self.rng.standard_normal(shape) * scale).astype(dtype.numpy)

    def stored_type(self):
        return I8 if self.dtype is I32 and self.chance(0.7) else self.dtype

    def argument(self, shape, scale, dtype=None):
        spec = Spec(tuple(shape), dtype or self.stored_type())
        self.arguments.append((spec, scale))
        value = self.block.insert_arg(tensor_type(spec), len(self.block.args))
        return Tensor(self.builder, value).cast(self.dtype)

    def constant(self, array):
        self.weight_count += 1
        return parameter(self.builder, f"w{self.weight_count}", array)

    def weight(self, shape, terms=1):
        scale = 1 / math.sqrt(largest(terms))
        if len(shape) > 1 and self.chance(0.08):
            stored = [self.pick([1, n]) for n in shape]
            if self.chance(0.3):
                return self.builder.fill(scale if self.dtype.is_float else 3, self.dtype, (*shape,))
            return self.weight(stored, terms).broadcast_to(shape)
        if all(isinstance(n, int) for n in shape) and self.chance(self.constant_share):
            return self.constant(self.data(shape, scale, self.stored_type())).cast(self.dtype)
        return self.argument(shape, scale)

    def grow(self, kinds):
        for _ in range(20):
            x = self.values[-1] if self.chance(0.7) else self.pick(self.values)
            try:
                y = self.pick(kinds)(x) if x.rank else None
            except fusec.FusecError:
                continue
            if y is not None and 0 < largest(y.spec.size) <= MOST_ELEMENTS:
                self.values.append(y)
                return

    def axis(self, x):
        return self.random.randrange(x.rank)

    def dense(self, x):
        terms, columns = x.shape[-1], self.pick([*WIDTHS, *[x.shape[-1]] * 8])
        if largest(terms * columns) > MOST_ELEMENTS:
            return None
        if self.chance(0.3):
            return x.apply(MatMul, transposed(self.weight((columns, terms), terms)))
        shape = self.pick([(terms, columns)] * 8 + [(terms,), (*x.shape[-3:-2], terms, columns)])
        return x.apply(MatMul, self.weight(shape, terms))

    def from_left(self, x):
        terms = x.shape[-2:][0]
        return self.weight((self.pick(WIDTHS), terms), terms).apply(MatMul, x)

    def einsum(self, x):
        x = x.reshape((*x.shape[: (at := self.axis(x) + 1)], 1, *x.shape[at:]))
        shape = [self.pick(WIDTHS if n == 1 else [1, n, n]) for n in x.shape]
        axes = tuple(a for a in range(x.rank) if a != at and self.chance(0.4))
        if largest(product(shape)) > MOST_ELEMENTS or not axes:
            return None
        weight = self.weight(shape, product(x.shape[a] for a in axes))
        a, b = self.pick([(x, weight), (weight, x)])
        return a.apply(Contract, b, axes=axes)

    def gram(self, x):
        y = self.pick(self.values)
        if min(x.rank, y.rank) < 2:
            return None
        a, b = self.pick([(x, transposed(y)), (transposed(x), y), (x, y)])
        return a.apply(MatMul, b) * (0.125 if self.dtype.is_float else 1)

    def attention(self, x):
        if x.rank < 2 or not self.dtype.is_float or not isinstance(x.shape[-1], int):
            return None
        heads, each = self.pick([1, 2, 3]), self.pick([4, 8, 12, 16, 40])
        other = x
        if self.chance(0.3):
            other = self.argument((*x.shape[:-2], self.size("T", 1, 9, 70), x.shape[-1]), 1)
        swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank]
        q, k, v = (
            y.apply(MatMul, self.weight((x.shape[-1], heads * each), x.shape[-1]))
            .reshape((*y.shape[:-1], heads, each))
            .transpose(swap)
            for y in (x, other, other)
        )
        scores = (q * 0.25).apply(MatMul, transposed(k))
        if largest(scores.spec.size) > MOST_ELEMENTS:
            return None
        if self.chance(0.3):
            is_late = scores.positions(-1, I64) > scores.positions(-2, I64)
            scores = select(is_late, -math.inf, scores)
        if self.chance(0.3):
            scores += self.argument(scores.shape[-self.pick([1, 2]) :], 1)
        if self.chance(0.7):
            y = scores.apply(Softmax).apply(MatMul, v)
        else:
            powers = (scores - scores.max([-1], True)).apply(ew.Exp)
            y = powers.apply(MatMul, v) / powers.sum([-1], True)
        return y.transpose(swap).reshape((*x.shape[:-1], heads * each))

    def window(self, x):
        def per_axis(*choices):
            return tuple(self.pick(choices) for _ in x.shape[2:])

        if self.chance(0.5):
            size = self.pick([1, 3, 3])
            sides = per_axis(size // 2) if self.chance(0.7) else per_axis(0, 1, 2)
            return per_axis(size), {"before": sides, "after": per_axis(size // 2)}
        sides = {name: per_axis(0, 0, 1, 2, 3) for name in ("before", "after")}
        steps = {"stride": per_axis(1, 1, 2, 3), "dilation": per_axis(1, 1, 1, 2)}
        return per_axis(1, 2, 3, 3, 5), sides | steps

    def conv(self, x, op=Conv):
        if x.rank < 3 or not isinstance(channels := x.shape[1], int):
            return None
        groups = self.pick([1] * 5 + [channels, math.gcd(channels, 4)])
        each = self.pick([1, 1, 2] if groups > 4 else [1, 5, 8, 19, 32, 48, *[channels] * 4])
        size, params = self.window(x)
        terms = channels // groups * math.prod(size)
        if terms * each > MOST_ELEMENTS:
            return None
        leading = (each * groups, channels // groups) if op is Conv else (channels, each)
        weights = [self.weight((*leading, *size), terms)]
        weights += [self.weight((each * groups,))] if self.chance(0.5) else []
        return x.apply(op, *weights, groups=groups, **params)

    def deconv(self, x):
        return self.conv(x, ConvTranspose)

    def pool(self, x):
        sides = (self.pick([0, 1]),) * (x.rank - 2)
        size, stride = ((self.pick(choices),) * (x.rank - 2) for choices in ([2, 3], [1, 2]))
        params = {"size": size, "stride": stride, "before": sides, "after": sides}
        return x.apply(self.pick([MaxPool, AvgPool]), **params) if x.rank > 2 else None

    def affine(self, x):
        axis = self.pick([1 if self.is_image and x.rank > 1 else x.rank - 1] * 3 + [self.axis(x)])
        shape = (x.shape[axis],)
        if axis == 1 and self.dtype in (F32, F64) and isinstance(shape[0], int):
            gamma, beta, mean, root = (self.weight(shape) for _ in range(4))
            operands = x, gamma, beta, mean, root * root + 1
            return self.builder.results(BatchNorm, *operands, training=False)[0]
        return x.apply(self.pick([ew.Add, ew.Mul, ew.Sub]), self.weight(shape).along(axis, x.rank))

    def activation(self, x):
        return x.apply(self.pick([Relu, ew.Tanh, ew.Abs, ew.Neg]))

    def normalize(self, x):
        if self.chance(0.5):
            return x.apply(Softmax, axis=self.axis(x))
        return x.apply(LayerNorm, epsilon=0.1)

    def combine(self, x):
        others = [y for y in self.values if y.rank == x.rank and y is not x]
        return x.apply(self.pick([ew.Add, ew.Add, ew.Mul, ew.Maximum]), self.pick(others or [x]))

    def reduce(self, x):
        if self.chance(0.15):
            return x.apply(CumSum, axis=self.axis(x)) * (0.125 if self.dtype.is_float else 1)
        axes = sorted({self.axis(x) for _ in range(self.pick([1, 1, 2, 4]))})
        if self.chance(0.3):
            axes = [a for a in range(x.rank) if a != (1 if self.is_image else x.rank - 1)]
        op = self.pick([Mean, Var, Var, Max] if self.dtype.is_float else [Sum, Max])
        y = x.reduce(op, axes, keepdims := self.chance(0.7))
        return x - y if keepdims and self.chance(0.5) else y

    def view(self, x):
        axis, kind = self.axis(x), self.random.randrange(6)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if kind == 0:
            return x.transpose(self.random.sample(range(x.rank), x.rank))
        if kind == 1:
            return x.reshape((*before, product(x.shape[axis : axis + 2]), *after[1:]))
        if kind == 2 and isinstance(size, int) and x.rank < 5:
            factor = math.gcd(size, self.pick([2, 3, 4, 8]))
            return x.reshape((*before, size // factor, factor, *after))
        if kind == 3:
            return x.apply(Flip, axes=(axis,))
        start, steps = [0] * x.rank, [1] * x.rank
        start[axis], steps[axis] = self.pick([0, 1]), self.pick([1, 2])
        count = self.pick([1, (size - start[axis] + steps[axis] - 1) // steps[axis]])
        return x.slice(start, (*before, count, *after), steps)

    def move(self, x):
        axis, kind = self.axis(x), self.random.randrange(4)
        if kind == 0:
            before, after = (tuple(self.pick([0, 0, 1, 2]) for _ in x.shape) for _ in range(2))
            return x.apply(Pad, self.pick([0, 1]), before=before, after=after)
        if kind == 1:
            return x.apply(Gather, self.constant(self.rng.integers(-1, 1, self.pick([1, 3, 9]))))
        alike = [y for y in self.values if y.shape == x.shape]
        parts = (self.pick(alike) for _ in range(self.pick([1, 1, 2, 5])))
        return x.apply(Concat, *parts, axis=axis)

    def assign(self, x):
        fitting = [y for y in self.block.args if y.type == x.value.type]
        target = Tensor(self.builder, self.pick(fitting)) if fitting else None
        self.builder.results(Assign, target or self.argument(x.shape, 1, self.dtype), x)

    def placement(self):
        placement = self.pick([{}] * 8 + [{"matmul": "unfused", "conv": "unfused"}])
        on_library = self.dtype in (F32, F64) and self.chance(0.08)
        return {"matmul": "library"} if on_library else placement

    def calls(self):
        """Yields each call's sizes and arguments."""
        for number in range(4):
            sizes = {
                name: self.length([0, 1, 1, 2, 3] if number == 3 else range(1, most + 1))
                for name, most in LARGEST.items()
            }
            shapes = [[evaluate(n, sizes) for n in spec.shape] for spec, *_ in self.arguments]
            if any(n < 0 for shape in shapes for n in shape):
                continue
            arrays = [
                guarded(self.laid_out(self.data(shape, scale, spec.dtype), n), number % 2)
                for n, (shape, (spec, scale)) in enumerate(zip(shapes, self.arguments, strict=True))
            ]
            if number == 2 and self.dtype.is_float and arrays[0].size:
                arrays[0].flat[self.rng.integers(arrays[0].size)] = self.pick([np.inf, np.nan])
            yield sizes, arrays


def transposed(x):
    return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def compare(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not dtype.is_float:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, 0, TOLERANCES[dtype] * scale)


def check(seed, target="cpu", cuts=UNCUT, binds_sizes=False):
    if binds_sizes:
        return check_bound_sizes(seed, target, cuts)
    model = Model(seed, cuts)
    placement = model.placement()
    text = f"seed {seed}, policy {model.policy}, placement {placement}\n{model.function}"
    with described(text):
        compiled = fusec.compile(model.module, target, policy=model.policy, placement=placement)
    for number, (sizes, arrays) in enumerate(model.calls()):
        copies = [x.copy() for x in arrays]
        with described(f"{text}\nsizes {sizes}, strides {[x.strides for x in arrays]}"):
            try:
                with np.errstate(all="ignore"):
                    function = concrete_copy(model.function, sizes)
                    expected = evaluate_concrete(function, copies, True)
            except fusec.FusecError as error:
                # An index is checked only if the element that it picks is used.
                with (suppress if "index" in error.cause else pytest.raises)(fusec.FusecError):
                    compiled(*arrays)
                continue
            with guarded_buffers(compiled, number % 2) if number else nullcontext():
                actual = compiled(*arrays)
            actual = actual if isinstance(actual, tuple) else (actual,)
            for got, wanted in zip([*actual, *arrays], [*expected, *copies], strict=True):
                compare(np.asarray(got), np.asarray(wanted), model.dtype)


def with_bound_sizes(function):
    """Returns a module that applies the function to slices, whose sizes are more arguments."""
    specs = [Spec(tuple(map(largest, x.shape)), x.dtype) for x in map(spec_of, function.args)]
    block = Block(arg_types=map(tensor_type, [*specs, *[Spec((), I64)] * len(LARGEST)]))
    builder, body = GraphBuilder(block.add_op), function.clone()
    given = [Tensor(builder, x) for x in block.args]
    substitute_sizes(
        body, dict(zip(LARGEST, map(flow.size_from, given[len(specs) :]), strict=True))
    )
    renamed = {
        inner: whole.slice([0] * whole.rank, spec_of(inner).shape).value
        for inner, whole in zip(body.args, given, strict=False)
    }
    block.add_ops(op.clone(renamed) for op in body.body.ops if not isinstance(op, Assign))
    return ModuleOp([FuncOp("main", (block.arg_types, body.function_type.outputs), Region(block))])


def check_bound_sizes(seed, target="cpu", cuts=UNCUT):
    """Checks a model on sizes from data. They may be 0, and no program is specialised for that."""
    model = Model(seed, cuts)
    with described(text := f"seed {seed}, policy {model.policy}\n{model.function}"):
        module = with_bound_sizes(model.function)
        compiled = fusec.compile(module, target, policy=model.policy, placement=model.placement())
    wholes = [model.data([*map(largest, x.shape)], scale, x.dtype) for x, scale in model.arguments]
    wholes = [guarded(x, seed % 2) for x in wholes]
    for empty in (None, *LARGEST):
        sizes = {name: model.length(range(1, most + 1)) for name, most in LARGEST.items()}
        sizes |= {empty: 0} if empty else {}
        shapes = [[evaluate(n, sizes) for n in spec.shape] for spec, _ in model.arguments]
        parts = [
            x[(*map(slice, shape), ...)].copy() for x, shape in zip(wholes, shapes, strict=True)
        ]
        with described(f"{text}\nsizes {sizes}"):
            try:
                with np.errstate(all="ignore"):
                    expected = evaluate_concrete(concrete_copy(model.function, sizes), parts, True)
            except fusec.FusecError:
                with suppress(fusec.FusecError):  # The op at fault may only have been assigned.
                    compiled(*wholes, *sizes.values())
                continue
            actual = compiled(*wholes, *sizes.values())
            for got, wanted in zip(as_tuple(actual), expected, strict=True):
                compare(np.asarray(got), np.asarray(wanted), model.dtype)
