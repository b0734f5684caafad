"""Draws random ONNX graphs, and checks them against onnxruntime.

onnxruntime runs each node alone, as it is drawn, since in a graph it skips float16's roundings.
Values stay finite, and sums exact, so all but a last inexact node must match exactly.
"""

import re

import numpy as np
import onnx
from drawing import MOST_STEPS, UNCUT, Drawing, casts_exactly, described, is_float, sums_exactly
from onnx import helper
from onnx_models import peer

import fusec

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 67, 257]
MOST_ELEMENTS = 40_000
DTYPES = ["float32"] * 6 + ["float64", "float16", "int32", "int64", "int8", "uint8", "bool"]
UNARY = "Neg Abs Relu Floor Ceil Round Sign Not IsNaN IsInf BitwiseNot Identity Size Shape"
BINARY = "Add Sub Mul " * 3 + "Min Max Sum Equal Less Greater LessOrEqual GreaterOrEqual And Or"
BINARY += " Xor BitwiseAnd BitwiseOr BitwiseXor PRelu Div Mod"
REDUCTIONS = "ReduceSum ReduceSum ReduceMax ReduceMin ReduceL1"
INEXACT = "Exp Log Sqrt Tanh Sigmoid Erf Sin Softmax LogSoftmax Softplus Gelu Elu HardSwish"
INEXACT += " ReduceMean ReduceL2 Reciprocal GlobalAveragePool"


class Unfit(Exception):
    """The node cannot be run on these values, or its result would not be exact."""


def _port(name, x, dims):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)


def _model(nodes, inputs, outputs, constants):
    weights = [onnx.numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "drawn", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def _is_exact(node, x, *others):
    if node.op_type in ("Div", "Mod"):
        return (others[0] > 0).all()
    if node.op_type == "Cast":
        return casts_exactly(x, helper.tensor_dtype_to_np_dtype(node.attribute[0].i).name)
    if node.op_type in ("MatMul", "Conv"):
        return all(sums_exactly(y * y) and sums_exactly(y / 2) for y in (x, *others))
    is_sum = "Sum" in node.op_type or node.op_type in ("ReduceL1", "ScatterElements")
    return not is_sum or all(map(sums_exactly, (x, *others)))


def evaluate(node, values):
    """Adds the node's outputs to the values."""
    feeds = {name: values[name] for name in node.input}
    inputs = [_port(name, x, x.shape) for name, x in feeds.items()]
    outputs = [*map(helper.make_empty_tensor_value_info, node.output)]
    if not _is_exact(node, *map(values.get, node.input)):
        raise Unfit
    try:
        results = peer(_model([node], inputs, outputs, {}).SerializeToString()).run(None, feeds)
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise Unfit from error
    if not all(0 < y.size <= MOST_ELEMENTS and (abs(y.astype(float)) < 1e4).all() for y in results):
        raise Unfit
    values.update(zip(node.output, results, strict=True))


class Graph(Drawing):
    def __init__(self, seed, cuts=UNCUT):
        super().__init__(seed, cuts)
        shape, dtype = self.shape(SIZES, [1, 2, 2, 3, 3, 4], MOST_ELEMENTS), self.pick(DTYPES)
        self.specs = {"x0": (shape, dtype), "x1": (self.broadcastable(shape), dtype)}
        self.symbolic = {n: f"d{n}" for n in shape if n > 1 and self.chance(0.5)}
        self.values, self.constants, self.nodes = self.feeds({}), {}, []
        self.names = list(self.values)
        kinds = [self.unary, self.binary, self.binary, self.reduce, self.view, self.move]
        for is_taken in self.steps(self.random.randrange(2, MOST_STEPS)):
            if not (is_taken and self.grow([*kinds, self.other])):
                self.names.append(self.recent(self.names))
        self.exact = {self.pick(self.names), self.names[-1]}
        self.inexact = {self.names[-1]} if self.grow([self.round_off]) else set()
        self.resized = {n: self.random.randrange(1, n + 9) for n in self.symbolic}

    def feeds(self, resized):
        return {
            name: self.laid_out(self.plain_array([resized.get(n, n) for n in shape], dtype, at), at)
            for at, (name, (shape, dtype)) in enumerate(self.specs.items())
        }

    def grow(self, kinds):
        for _ in range(10):
            count, name = len(self.nodes), self.recent(self.names)
            try:
                self.names.append(self.pick(kinds)(name, self.values[name]))
                return True
            except Unfit:
                del self.nodes[count:]
        return False

    def node(self, op, *inputs, outputs=1, **attributes):
        """Adds and runs a node. Inputs that are not names become initializers."""
        names = []
        for each in inputs:
            if not isinstance(each, str):
                each, array = f"c{len(self.constants)}", np.array(each)
                self.constants[each] = self.values[each] = array
            names.append(each)
        results = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        evaluate(node := helper.make_node(op, names, results, **attributes), self.values)
        self.nodes.append(node)
        return self.pick(results)

    def axis(self, x):
        return self.random.randrange(-x.ndim, x.ndim) if x.ndim else 0

    def axes(self, x):
        return np.array([a for a in range(x.ndim) if self.chance(0.5)], np.int64)

    def weight(self, shape, dtype):
        return self.plain_array(shape, dtype, 2 + len(self.constants))

    def unary(self, name, x):
        if self.chance(0.3):
            to = helper.np_dtype_to_tensor_dtype(np.dtype(self.pick(DTYPES)))
            return self.node("Cast", name, to=to)
        if self.chance(0.15):
            return self.node("Clip", name, *np.array([1, 3]).astype(x.dtype))
        return self.node(self.pick(UNARY.split()), name)

    def binary(self, name, x):
        other = self.recent(self.names)
        if self.chance(0.3):
            other = self.weight(self.broadcastable(x.shape), x.dtype)
            other = abs(other) + (other == 0) if self.chance(0.5) else other
        elif np.size(x) * np.size(self.values[other]) > MOST_ELEMENTS**1.5:
            raise Unfit
        op = self.pick(BINARY.split())
        options = {"fmod": int(is_float(x) or self.chance(0.5))} if op == "Mod" else {}
        return self.node(op, name, other, **options)

    def reduce(self, name, x):
        keepdims, axis, kind = self.pick([0, 1, 1]), self.axis(x), self.random.randrange(6)
        if kind == 0:
            options = {"axis": axis, "keepdims": keepdims, "select_last_index": self.pick([0, 1])}
            return self.node(self.pick(["ArgMax", "ArgMin"]), name, **options)
        if kind == 1:
            options = {"exclusive": self.pick([0, 1]), "reverse": self.pick([0, 1])}
            return self.node("CumSum", name, axis, **options)
        if kind == 2:
            return self.node("TopK", name, [2], outputs=2, axis=axis, largest=self.pick([0, 1]))
        return self.node(self.pick(REDUCTIONS.split()), name, self.axes(x), keepdims=keepdims)

    def view(self, name, x):
        axis, kind = self.axis(x), self.random.randrange(7)
        if kind == 0 and x.ndim:
            return self.node("Transpose", name, perm=self.random.sample(range(x.ndim), x.ndim))
        if kind == 1:
            return self.node("Reshape", name, self.pick([[-1], [0, -1], [-1, 2], [0, 1, -1, 4]]))
        if kind == 2:
            return self.node("Flatten", name, axis=axis)
        if kind == 3:
            return self.node(self.pick(["Squeeze", "Unsqueeze"]), name, [axis])
        if kind == 4:
            shape = self.node("Shape", self.recent(self.names))
            return self.node(self.pick(["Reshape", "Expand"]), name, shape)
        window = self.pick([(1, 1 << 40, 1), (0, -1, 2), (-1, -(1 << 40), -1), (-2, 0, -3)])
        return self.node("Slice", name, *([n] for n in (*window[:2], axis, window[2])))

    def move(self, name, x):
        axis, kind = self.axis(x), self.random.randrange(6)
        if kind == 0:
            return self.node("Concat", name, self.recent(self.names), name, axis=axis)
        if kind == 1:
            return self.node("Split", name, outputs=2, axis=axis, num_outputs=2)
        if kind == 2 and x.ndim:
            mode = self.pick(["constant", "edge", "reflect", "wrap"])
            return self.node("Pad", name, [self.pick([0, 0, 1]) for _ in x.shape * 2], mode=mode)
        if kind == 3 and x.ndim:
            return self.node("Tile", name, [self.pick([1, 1, 2]) for _ in x.shape])
        if kind == 4:
            return self.node("Trilu", name, self.pick([-1, 0, 2]), upper=self.pick([0, 1]))
        return self.node("Gather", name, self.pick([-1, [0, -1, 0], [[0], [-1]]]), axis=axis)

    def other(self, name, x):
        axis, kind, second = self.axis(x), self.random.randrange(6), self.recent(self.names)
        if kind == 0 and x.ndim:
            return self.node("MatMul", name, self.weight((x.shape[-1], self.pick(SIZES)), x.dtype))
        if kind == 1 and x.ndim > 2:
            shape = self.pick([1, 8]), x.shape[1], *(self.pick([1, 3]) for _ in x.shape[2:])
            return self.node("Conv", name, self.weight(shape, x.dtype), auto_pad="SAME_UPPER")
        if kind == 2 and x.ndim > 2 and min(x.shape[2:]) > 1:
            return self.node("MaxPool", name, kernel_shape=[2] * (x.ndim - 2))
        mask = self.node("Greater", name, np.zeros((), x.dtype))
        if kind == 3:
            return self.node("Where", mask, name, second)
        positions = self.node("Neg", self.node("Cast", mask, to=onnx.TensorProto.INT64))
        if kind == 4:
            return self.node("ScatterElements", name, positions, name, axis=axis, reduction="add")
        return self.node("GatherElements", name, positions, axis=axis)

    def round_off(self, name, x):
        if not is_float(x) or not sums_exactly(x):
            raise Unfit
        return self.node(self.pick(INEXACT.split()), name)

    def model(self):
        inputs = [
            _port(name, self.values[name], [self.symbolic.get(n, n) for n in shape])
            for name, (shape, _) in self.specs.items()
        ]
        outputs = [_port(name, self.values[name], None) for name in self.outputs]
        used = {name for node in self.nodes for name in node.input}
        constants = {name: x for name, x in self.constants.items() if name in used}
        return _model(self.nodes, inputs, outputs, constants)

    @property
    def outputs(self):
        return sorted(self.exact | self.inexact)


def check(seed, cuts=UNCUT):
    with np.errstate(all="ignore"):
        graph = Graph(seed, cuts)
        model = graph.model()
        # Weights come from the seed, and would bury the rest.
        listing = re.sub(r"{[^{}]{60,}?}(?=[,>])", "{...}", onnx.printer.to_text(model.graph))
        text = f"seed {seed}, policy {graph.policy}\n{listing}"
        with described(text):
            session = fusec.onnx.InferenceSession(model.SerializeToString(), policy=graph.policy)
        for feeds in map(graph.feeds, ({}, graph.resized)):
            values = feeds | graph.constants
            try:
                for node in graph.nodes:
                    evaluate(node, values)
            except Unfit:
                continue
            with described(f"{text}\n{[(x.shape, x.strides) for x in feeds.values()]}"):
                for name, got in zip(graph.outputs, session.run(None, feeds), strict=True):
                    wanted, error = values[name], 0
                    if name in graph.inexact:
                        # onnxruntime's approximations are good to about 1e-6, even in float64.
                        error = max(2 * np.finfo(wanted.dtype).eps, 2e-6)
                    np.testing.assert_allclose(got, wanted, error, error, strict=True)
