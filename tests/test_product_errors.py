"""An element of a product or convolution errs only in proportion to its own terms.

The sum of their magnitudes comes from the same product of the operands' magnitudes, in float64.
"""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from weighted import model

import fusec
from fusec import nn
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.nn.convolution import Conv

MULTIPLE = 64 * np.finfo(np.float32).eps
"""The error allowed per unit of magnitude, which is far below the worst case.
"""
IMAGE, FILTERS = (2, 64, 16, 16), (64, 64, 3, 3)


def hard_operands(*shapes):
    """Yields operands that are sparse, positive, of mixed scales, with outliers, or huge."""
    rng = np.random.default_rng(0)

    def normal(shape):
        return rng.standard_normal(shape)

    def sparse(shape):
        return abs(normal(shape)) * (rng.random(shape) < 0.003)

    def scales(shape):
        return normal(shape) * 10.0 ** rng.integers(-9, 9, shape)

    def outliers(shape):
        return normal(shape) + 1e18 * (rng.random(shape) < 1e-4)

    def huge(shape):
        return sparse(shape) * 1e37

    for first, second in [
        (sparse, lambda shape: abs(normal(shape))),
        (scales, sparse),
        (outliers, normal),
        (scales, scales),
        (huge, lambda shape: normal(shape) / 4),
    ]:
        kinds = first, second, sparse
        yield [kind(shape).astype(np.float32) for kind, shape in zip(kinds, shapes, strict=False)]


def assert_proportionate(results, exact, operands):
    """Checks the results against `exact`, a torch function that is linear in each operand."""
    wide = [torch.from_numpy(each).double() for each in operands]
    expected, magnitudes = exact(*wide), exact(*(each.abs() for each in wide))
    for got, wanted, size in zip(results, expected, magnitudes, strict=True):
        assert ((torch.as_tensor(got) - wanted).abs() <= MULTIPLE * size).all()


def session_of(node, x, w):
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float{list(x.shape)} x) => (y) {{ y = {node} (x, w) }}""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return fusec.onnx.InferenceSession(proto)


def convolved(x, w):
    return [F.conv2d(x, w, padding=1)]


def multiplied(x, w):
    return [x @ w]


def ir_conv(x, w):
    return x.apply(Conv, w, before=(1, 1), after=(1, 1))


jitted_conv = fusec.jit(lambda x, w: nn.conv(x, w, padding=1))
jitted_matmul = fusec.jit(lambda x, w: x @ w)
CONVOLUTIONS = {
    "ir": lambda x, w: fusec.compile(model(ir_conv, x, w=w))(x),
    "onnx": lambda x, w: session_of("Conv <pads = [1, 1, 1, 1]>", x, w).run(None, {"x": x})[0],
    "jit": jitted_conv,
}
PRODUCTS = {
    "ir": lambda x, w: fusec.compile(model(lambda x, w: x.apply(MatMul, w), x, w=w))(x),
    "onnx": lambda x, w: session_of("MatMul", x, w).run(None, {"x": x})[0],
    "jit": jitted_matmul,
}


@pytest.mark.parametrize("front_end", CONVOLUTIONS)
def test_convolution(front_end):
    for operands in hard_operands(IMAGE, FILTERS):
        assert_proportionate([CONVOLUTIONS[front_end](*operands)], convolved, operands)


@pytest.mark.parametrize("terms", [200, 6000])
@pytest.mark.parametrize("front_end", PRODUCTS)
def test_matrix_product(front_end, terms):
    for operands in hard_operands((37, terms), (terms, 50)):
        assert_proportionate([PRODUCTS[front_end](*operands)], multiplied, operands)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [(convolved, (IMAGE, FILTERS, IMAGE)), (multiplied, ((37, 200), (200, 50), (37, 50)))],
)
def test_torch_with_gradients(layer, shapes):
    def with_gradients(layer):
        def run(x, w, slopes):
            leaves = [each.detach().requires_grad_() for each in (x, w)]
            (y,) = layer(*leaves)
            return y.detach(), *torch.autograd.grad(y, leaves, slopes)

        return run

    compiled = torch.compile(layer, backend="fusec", options={"products": "fusec"})
    for operands in hard_operands(*shapes):
        results = with_gradients(compiled)(*map(torch.from_numpy, operands))
        assert_proportionate(results, with_gradients(layer), operands)


@pytest.mark.parametrize(
    ("node", "exact", "filters"),
    [
        (
            "Conv <strides = [2, 3], dilations = [2, 1]>",
            (F.conv2d, (2, 3), 0, (2, 1)),
            (9, 8, 3, 2),
        ),
        ("Conv <group = 8, pads = [1, 1, 1, 1]>", (F.conv2d, 1, 1, 1, 8), (8, 1, 3, 3)),
        ("ConvTranspose <strides = [2, 3]>", (F.conv_transpose2d, (2, 3)), (8, 9, 3, 2)),
    ],
)
def test_an_infinity_reaches_only_the_windows_that_hold_it(node, exact, filters, normal):
    x, w = normal(1, 8, 11, 11), abs(normal(*filters))
    session, function, options = session_of(node, x, w), exact[0], exact[1:]
    (before,) = session.run(None, {"x": x})
    x[0, 3, 4, 6] = np.inf
    reached = function(torch.from_numpy(x).isinf().float(), torch.ones(filters), None, *options)
    assert reached.any()
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.where(reached, np.inf, before))


def test_a_contraction_with_a_flag_still_parses():
    text = """
    func.func @main(%x: tensor<3xf32>, %flag: tensor<i1>) -> tensor<f32> {
      %y = graph.contract %x, %x, %flag {axes = [0]} : tensor<f32>
      func.return %y : tensor<f32>
    }"""
    assert fusec.compile(text)(np.float32([1, 2, 3]), True) == 14
