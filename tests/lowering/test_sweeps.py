"""Attention over blocks of keys, against torch in float64 and against the reference evaluator."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_programs import check_against_reference, schedule
from ml_dtypes import bfloat16
from support import assert_close, gradients, tensors

import fusec
from fusec import nn
from fusec.dialects import loop
from fusec.targets.cpu import processors

QUERIES, KEYS = 301, 1131
AHEAD = np.arange(KEYS) - np.arange(QUERIES)[:, None]
WINDOW = (AHEAD > 500) & (AHEAD < 700)
WINDOW[7] = False
PADDING = np.where(np.arange(KEYS) < np.array([70, 1000]).reshape(2, 1, 1, 1), -1e4, 0)
CASES = {
    "causal, in groups": ((2, 4), (2, 2), None, True),
    "a sliding window, and one head of keys": ((1, 12), (1, 1), WINDOW, False),
    "padding on the left": ((2, 2), (2, 2), PADDING.astype(np.float32), False),
    "one head": ((), (), None, False),
}


def bounded_sweeps(kernel):
    return sum(isinstance(op, loop.Let) for op in kernel.walk()) // 2


@pytest.mark.parametrize("case", CASES)
def test_both_passes_store_no_scores(normal, case):
    heads, shared, mask, is_causal = CASES[case]
    q, dy = normal(*heads, QUERIES, 24), normal(*heads, QUERIES, 40)
    k, v = normal(*shared, KEYS, 24), normal(*shared, KEYS, 40)
    masks = [] if mask is None else [mask]

    def by_torch(*operands):
        options = {"is_causal": is_causal, "enable_gqa": bool(heads)}
        return F.scaled_dot_product_attention(*operands, *tensors(*masks), **options)

    def both(*arrays):
        *operands, dy = arrays
        y = nn.attention(*operands, is_causal=is_causal)
        return y, *nn.attention_grad(dy, *operands, is_causal=is_causal)

    compiled = fusec.compile(fusec.jit(both).ir(q, k, v, *masks, dy))
    expected = by_torch(*tensors(q, k, v)).numpy(), *gradients(by_torch, dy, q, k, v)
    assert_close(compiled(q, k, v, *masks, dy), expected, 1e-5)
    kernels, largest = schedule(compiled, q, k, v, *masks, dy)
    assert sum(map(bounded_sweeps, kernels)) == (2 if heads else 0)
    assert largest < np.prod(heads) * QUERIES * KEYS


def text(params, mask="f32", queries="?", dims=", #graph.dims<Q>"):
    x = f"tensor<2x{queries}x16xf32{dims}>"
    kv, rows = "tensor<2x?x16xf32, #graph.dims<K>>", f"tensor<2x{queries}xf32{dims}>"
    return f"""
    func.func @main(%dy: {x}, %q: {x}, %k: {kv}, %v: {kv},
                    %mask: tensor<?x{mask}, #graph.dims<K>>, %seed: tensor<i64>)
        -> ({x}, {rows}, {x}, {kv}, {kv}) {{
      %y, %l = nn.attention %q, %k, %v, {params[0]} {{bounded = true, {params[1]}}}
      %dq, %dk, %dv = nn.attention_grad %dy, %q, %k, %v, {params[0]}, %y, %l
          {{bounded = true, saved = true, {params[1]}}}
      func.return %y, %l, %dq, %dk, %dv : {x}, {rows}, {x}, {kv}, {kv}
    }}"""


@pytest.mark.parametrize(
    "params",
    [
        ("%mask, %seed", "causal = true, past = K - Q, dropout = 0.25"),
        ("%mask", 'zeroed_rows = "undefined"'),
    ],
)
def test_what_is_skipped_could_change_nothing(normal, params):
    """One program takes any lengths, and special values in the places that are hidden."""
    compiled, seed = fusec.compile(text(params)), np.int64(5)
    for queries, keys in ((1, 1), (70, 3), (67, 1100)):
        operands = [normal(2, n, 16) for n in (queries, queries, keys, keys)]
        mask = np.where(np.arange(keys) % 1000 < 700, -1e4, 0).astype(np.float32)
        check_against_reference(compiled, *operands, mask, seed)
    for number, value in ((0, np.inf), (1, np.nan), (2, np.nan), (2, 1e5), (3, np.inf)):
        spoilt = [x.copy() for x in operands]
        spoilt[number][1, 5, 0] = value
        if value == 1e5:  # The score outweighs its mask, but only the forward pass is accurate.
            y, *_ = compiled(*spoilt, mask, seed)
            assert not np.allclose(y, compiled(*operands, mask, seed)[0], atol=0.1)
        else:
            check_against_reference(compiled, *spoilt, mask, seed)
    for value in (-np.inf, np.finfo(np.float32).min):
        check_against_reference(compiled, *operands, np.full(keys, value, np.float32), seed)


def test_the_gradient_of_a_row_that_a_large_mask_covers(normal):
    q, k, v, dy = (normal(4, 300, 16) for _ in range(4))
    _, _, dv = fusec.jit(nn.attention_grad)(dy, q, k, v, np.full(300, -1e30, np.float32))
    assert_close(dv, np.broadcast_to(dy.mean(1, np.float64, keepdims=True), dv.shape), 1e-5)


@pytest.mark.parametrize("policy", ["all", "none"])
def test_any_legal_fusion_is_right(normal, policy):
    source = text(("%mask", "causal = true"), "i1", 150, "")
    operands = [normal(2, n, 16) for n in (150, 150, 200, 200)]
    compiled = fusec.compile(source, policy=policy)
    check_against_reference(compiled, *operands, normal(200) > -1, np.int64(0))


@pytest.mark.parametrize("is_causal", [False, True])
def test_bfloat16_dots_at_odd_lengths(normal, schedule_for, is_causal):
    """The error is that of rounding each weight, and the result, to bfloat16."""
    schedule_for(processors.ZEN5)
    x, kv = "tensor<2x?x16xbf16, #graph.dims<Q>>", "tensor<2x?x16xbf16, #graph.dims<K>>"
    causal = f"narrow = true, causal = {str(is_causal).lower()}"
    compiled = fusec.compile(f"""
    func.func @main(%dy: {x}, %q: {x}, %k: {kv}, %v: {kv}) -> ({x}, {x}, {kv}, {kv}) {{
      %y, %l = nn.attention %q, %k, %v {{{causal}}}
      %dq, %dk, %dv = nn.attention_grad %dy, %q, %k, %v, %y, %l {{saved = true, {causal}}}
      func.return %y, %dq, %dk, %dv : {x}, {x}, {kv}, {kv}
    }}""")
    by_torch = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    for queries, keys in ((1, 2), (3, 1), (169, 513), (90, 130)):
        arrays = [normal(2, n, 16).astype(bfloat16) for n in (queries, queries, keys, keys)]
        wide = [each.astype(np.float64) for each in arrays]
        expected = by_torch(*tensors(*wide[1:])).numpy(), *gradients(by_torch, *wide)
        for got, wanted in zip(compiled(*arrays), expected, strict=True):
            assert abs(got.astype(np.float64) - wanted).max() <= 2**-6 * max(abs(wanted).max(), 0.5)
    kernels, _ = schedule(compiled, *arrays)
    products = [
        x for each in kernels for x in each.walk() if isinstance(x, loop.Reduce) and x.lanes
    ]
    assert [each.dot for each in products] == ["bf16"] * 7


def test_a_maximum_that_keeps_growing(normal, vector_bits):
    q, v = np.ones((2, 40, 8), np.float32), normal(2, 3000, 8)
    k = np.broadcast_to(np.linspace(-90, 90, 3000, dtype=np.float32)[:, None], v.shape).copy()
    expected = torch.softmax(tensors(q @ k.mT)[0], -1).numpy() @ v
    assert_close(fusec.jit(nn.attention)(q, k, v, scale=1), expected, 1e-4)
