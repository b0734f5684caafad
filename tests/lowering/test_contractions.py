"""Tiles of registers, at every kind of edge, against NumPy and torch in float64."""

import numpy as np
import pytest
import random_models
import torch
from support import assert_close, assert_same, check_close, lowered, run_python

import fusec
from fusec import nn


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def prepared_ops(compiled, kind):
    return [op for op in compiled.executable.weights.prepared.walk() if isinstance(op, kind)]


def layer(rows, terms, columns, dtype="f32"):
    size, dims = (rows, "") if rows else ("?", ", #graph.dims<M>")
    x, y = (f"tensor<{size}x{n}x{dtype}{dims}>" for n in (terms, columns))
    return f"""
    func.func @main(%x: {x}) -> {y} {{
      %w = graph.parameter {{key = "w"}} : tensor<{terms}x{columns}x{dtype}>
      %y = graph.matmul %x, %w
      %z = nn.relu %y
      func.return %z : {y}
    }}"""


@pytest.mark.parametrize(("terms", "columns"), [(2, 8), (100, 77), (1300, 200)])
@pytest.mark.usefixtures("vector_bits")
def test_one_kernel_serves_any_number_of_rows(terms, columns):
    w = normal(terms, columns)
    compiled = fusec.compile(layer(None, terms, columns), parameters={"w": w})
    x = normal(300, terms)
    whole = compiled(x)
    assert_close(whole, np.maximum(x.astype(np.float64) @ w, 0), 4e-6)
    for rows in (*range(15), 49, 143, 145):
        assert_same(compiled(x[:rows]), whole[:rows])
    assert len(compiled.explain(x).kernels) == 1


@pytest.mark.parametrize("rows", [1, 3, 7, 8, 13, 150])
def test_known_numbers_of_rows(rows):
    x, w = normal(rows, 40).astype(np.float64), normal(40, 21).astype(np.float64)
    compiled = fusec.compile(layer(rows, 40, 21, "f64"), parameters={"w": w})
    assert_close(compiled(x), np.maximum(x @ w, 0), 1e-14)


def test_a_thin_layer_rounds_alike_for_any_known_number_of_rows():
    x, parameters = normal(20, 300), {"w": normal(300, 3)}
    one, many = (fusec.compile(layer(n, 300, 3), parameters=parameters)(x[:n]) for n in (1, 20))
    assert_same(one, many[:1])


@pytest.mark.parametrize(
    "operands",
    [
        lambda: (normal(70, 90), normal(90, 130)),
        lambda: (normal(90, 70).T, normal(130, 90).T),
        lambda: (normal(9, 300), normal(300, 100)),
        lambda: (normal(9, 70), normal(300, 70).T),
        lambda: (normal(5, 30, 20), normal(5, 20, 19)),
        lambda: (normal(3, 1, 30, 20)[:, :, ::-1, ::2], normal(4, 10, 50)[..., ::-2]),
        lambda: (normal(2, 50), normal(50, 1100)),
        lambda: (normal(31, 200), normal(200, 333)),
        lambda: (normal(70, 90), normal(90, 3)),
        lambda: (normal(3, 70), normal(300, 70).T),
        lambda: (normal(133, 301), normal(301)),
        lambda: (normal(30, 3), normal(3, 3)),
        lambda: (normal(3, 600), normal(45, 600).T),
        lambda: (normal(45, 600), normal(600, 3)),
    ],
    ids=[
        *("packed", "turned", "staged", "swapped", "narrow in place", "strided"),
        *("two rows", "long stage", "thin", "thin and swapped", "rows together", "interleaved"),
        *("dots of few rows", "dots of few columns"),
    ],
)
@pytest.mark.usefixtures("vector_bits")
def test_operands_in_any_layout(operands):
    check_close(lambda a, b: np.tanh(a @ b / 8), *operands(), tolerance=4e-6)


THIN = {
    "dots, with a partial panel and vector": lambda: (normal(5, 1101), normal(39, 1101).T),
    "dots of several tiles": lambda: (normal(9, 300), normal(42, 300).T),
    "dots of a copy, swapped": lambda: (normal(2, 45, 300), normal(2, 300, 3)),
    "passes": lambda: (normal(7, 403), normal(403, 301)),
    "parts and a remainder": lambda: (normal(2503, 45).T, normal(2503, 37)),
    "swapped": lambda: (normal(1100, 500).T, normal(1100, 9)),
    "transposed blocks": lambda: (normal(41, 301), normal(83, 301).T),
}


@pytest.mark.parametrize("name", THIN)
@pytest.mark.parametrize("is_static", [False, True])
def test_thin_products(name, is_static, schedule_for):
    schedule_for(512 if is_static else 256)
    a, b = THIN[name]()
    a[..., 1, -1], b[..., -1, 2] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b
    x, w, y = (f"tensor<{'x'.join(map(str, each.shape))}xf32>" for each in (a, b, expected))
    text = f"""func.func @main(%x: {x}, %w: {w}) -> {y} {{
      %y = graph.matmul %x, %w
      func.return %y : {y}
    }}"""
    product = fusec.compile(text) if is_static else fusec.jit(lambda a, b: a @ b)
    assert_close(product(a, b), expected, 4e-6)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_error_of_a_few_rows_does_not_grow_with_the_length(is_transposed):
    a = np.full((2, 30_000), 0.1, np.float32)
    b = np.ones((30_000, 520), np.float32, order="F" if is_transposed else "C")
    check_close(lambda a, b: a @ b, a, b, tolerance=4e-6)


def test_a_sum_that_is_cut_into_parts_may_be_too_short_for_them():
    dy, x = (f"tensor<2x{n}x?x?xf32, #graph.dims<H, W>>" for n in (4, 3))
    weight = "tensor<4x3x3x3xf32>"
    gradient = fusec.compile(f"""func.func @main(%dy: {dy}, %x: {x}, %w: {weight}) -> {weight} {{
      %dw = nn.conv_weight_grad %dy, %x, %w {{before = [1, 1], after = [1, 1]}} : {weight}
      func.return %dw : {weight}
    }}""")
    for size in 40, 9, 8, 1:
        dy, x = (normal(2, size, size, n).transpose(0, 3, 1, 2) for n in (4, 3))
        images = (torch.from_numpy(each).double() for each in (x, dy))
        expected = torch.nn.grad.conv2d_weight(next(images), (4, 3, 3, 3), next(images), padding=1)
        assert_close(gradient(dy, x, normal(4, 3, 3, 3)), expected.numpy(), 4e-6)


def test_a_chain_with_weights_is_one_kernel_and_rounds_alike():
    def chain(rows):
        x = f"tensor<{rows}x24xf32>"
        text = f"""func.func @main(%x: {x}) -> {x} {{
          %up = graph.parameter {{key = "up"}} : tensor<24x700xf32>
          %down = graph.parameter {{key = "down"}} : tensor<700x24xf32>
          %a = graph.matmul %x, %up
          %h = nn.relu %a
          %y = graph.matmul %h, %down
          func.return %y : {x}
        }}"""
        return fusec.compile(text, parameters={"up": up, "down": down})

    x, up, down = normal(600, 24), normal(24, 700), normal(700, 24)
    many, few = chain(600), chain(20)
    assert (len(many.explain(x).kernels), len(few.explain(x[:20]).kernels)) == (1, 2)
    assert_close(many(x), np.maximum(x.astype(np.float64) @ up, 0) @ down, 4e-6)
    assert_same(few(x[:20]), many(x)[:20])


@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (9, 70), (77, 21)])
@pytest.mark.usefixtures("vector_bits")
def test_the_error_does_not_grow_with_the_length(rows, columns):
    a, b = np.full((rows, 200_000), 0.1, np.float32), np.ones((200_000, columns), np.float32)
    a[0, 5] = np.inf
    check_close(lambda a, b: a @ b, a, b, tolerance=2e-6)


@pytest.mark.usefixtures("vector_bits")
def test_padding_of_a_panel_does_not_reach_the_result():
    a, b = normal(20, 30), normal(30, 17)
    a[3, 4], b[5, 16] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        check_close(lambda a, b: a @ b, a, b, tolerance=4e-6)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def scaled_late(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / 4
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


ATTENTIONS = {
    "plain": lambda q, k, v: softmax(q @ k.swapaxes(-1, -2) / 4) @ v,
    "scaled first": lambda q, k, v: nn.softmax((q / 2) @ (k / 2).swapaxes(-1, -2)) @ v,
    "scaled late": scaled_late,
    "causal": lambda q, k, v: (
        softmax(np.where(np.tri(301, dtype=bool), q @ k.swapaxes(-1, -2) / 4, -np.inf)) @ v
    ),
    "einsum": lambda q, k, v: np.einsum(
        "bhst,bhtd->bshd", softmax(np.einsum("bhsd,bhtd->bhst", q, k) / 4), v
    ),
    "shared keys": lambda q, k, v: softmax(q @ k[:, :1].swapaxes(-1, -2) / 4) @ v[:, :1],
    "one head": lambda q, k, v: softmax(q[0, 0] @ k[0, 0].T / 4) @ v[0, 0],
}


@pytest.mark.parametrize("spelling", ATTENTIONS)
@pytest.mark.usefixtures("vector_bits")
def test_attention_never_stores_its_scores(spelling):
    q, k, v = normal(3, 2, 2, 301, 12)
    check_close(ATTENTIONS[spelling], q, k, v, tolerance=8e-6)
    jitted = fusec.jit(ATTENTIONS[spelling])
    assert sum("graph.matmul" in str(kernel.ops) for kernel in jitted.explain(q, k, v).kernels) == 1
    assert lowered(jitted, *normal(3, 2, 2, 301, 8))[1] == 0


@pytest.mark.usefixtures("vector_bits")
def test_batch_statistics_are_taken_in_the_epilogue():
    def statistics(x, w):
        y = nn.conv(x, w, padding=1) + 40000
        return y.mean((0, 2, 3)), y.var((0, 2, 3))

    x, w = normal(4, 8, 30, 30), normal(32, 8, 3, 3)
    y = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1).numpy()
    jitted = fusec.jit(statistics)
    assert_close(jitted(x, w), (y.mean((0, 2, 3)) + 40000, y.var((0, 2, 3))), 2e-5)
    assert lowered(jitted, x, w)[1] == 1  # The padded x, and no y.


def test_bits_do_not_depend_on_the_threads():
    script = """
    import hashlib
    a, b = np.random.default_rng(0).standard_normal((2, 700, 700), np.float32)
    print(hashlib.sha256(fusec.jit(lambda a, b: (a @ b).var(0))(a, b)).hexdigest())
    """
    assert run_python(script, FUSEC_NUM_THREADS="1") == run_python(script, FUSEC_NUM_THREADS="3")


@pytest.mark.parametrize("seed", range(14))
def test_random_model(seed, schedule_for):
    schedule_for(512 >> seed % 3)
    random_models.check(seed)


def test_every_product_is_a_term_where_an_operand_repeats_along_the_sum():
    compiled = fusec.compile("""
    func.func @main(%x: tensor<1x1xf32>, %w: tensor<2x1xf32>) -> tensor<1xf32> {
      %y = graph.contract %x, %w {axes = [0]}
      func.return %y : tensor<1xf32>
    }""")
    operands = np.full((1, 1), np.inf, "f4"), np.array([[2], [-1]], "f4")
    assert np.isnan([compiled(*operands), compiled.reference(*operands)]).all()


def test_paired_operands_hold_two_terms_each():
    program = """
    func.func @main(%a: tensor<5x1x7xi32>, %b: tensor<1x16x7xi32>) -> tensor<5x16xi32> {
      %y = graph.contract %a, %b {axes = [2], lanes = 16, paired = true}
      func.return %y : tensor<5x16xi32>
    }"""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-999, 999, shape, np.int16) for shape in ((5, 1, 14), (1, 16, 14)))
    result = fusec.compile(program)(a.view(np.int32), b.view(np.int32))
    assert_same(result, (a.astype(np.int32) * b).sum(2, np.int32))
