"""Attention over a key-value cache, against the plain formula in float64."""

import ml_dtypes
import numpy as np
import pytest
from compiled_programs import check_against_reference, schedule
from support import assert_close, run_python

import fusec
from fusec import nn

TYPES = {
    "f32": (np.float32, 1e-5),
    "bf16": (ml_dtypes.bfloat16, 2**-7),
    "f16": (np.float16, 2**-10),
}


def by_formula(q, k, v, seen=True, softcap=None):
    """Takes `[batch, heads, length, width]`, and ignores keys that no query of an item sees."""
    q, k, v = (x.astype(np.float64).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
    seen = np.broadcast_to(seen, scores.shape)
    scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ np.where(seen.any(-2)[..., None], v, 0) / weights.sum(-1, keepdims=True)


def text(dtype="f32", mask="", params="", heads=6, groups=2):
    def typed(*shape, element=dtype):
        sizes = "".join(f"{'?' if isinstance(n, str) else n}x" for n in shape)
        dims = ", ".join(n for n in shape if isinstance(n, str))
        return f"tensor<{sizes}{element}, #graph.dims<{dims}>>"

    q, cache = typed("B", heads, "Q", 40), typed("B", groups, "N", 40)
    shape = (1, 1) if mask == "i32" else ("Q", "N")
    argument = mask and f", %mask: {typed('B', 1, *shape, element=mask)}"
    return f"""
    func.func @main(%q: {q}, %k: {cache}, %v: {cache}{argument}) -> {q} {{
      %y, %l = nn.attention %q, %k, %v{mask and ", %mask"} {params}
      func.return %y : {q}
    }}"""


def operands(normal, dtype, batch, queries, keys, heads=6, groups=2):
    shapes = (heads, queries), (groups, keys), (groups, keys)
    return [normal(batch, *shape, 40).astype(TYPES[dtype][0]) for shape in shapes]


@pytest.mark.parametrize("dtype", TYPES)
def test_one_program_serves_the_prompt_and_each_token(normal, dtype):
    compiled = fusec.compile(text(dtype, params="{causal = true, past = N - Q}"))
    for batch, queries, keys in ((1, 1, 1), (2, 1, 37), (1, 1, 2500), (1, 2, 700), (2, 150, 333)):
        q, k, v = operands(normal, dtype, batch, queries, keys)
        seen = np.arange(keys) <= np.arange(keys - queries, keys)[:, None]
        y = compiled(q, k, v)
        assert y.dtype == q.dtype
        assert_close(y.astype(np.float64), by_formula(q, k, v, seen), TYPES[dtype][1])
    _, largest = schedule(compiled, *(arrays := operands(normal, dtype, 1, 1, 5000)))
    assert largest < arrays[1].size // 20


@pytest.mark.parametrize("mask", ["i1", "f16", "f32"])
def test_keys_outside_a_window_are_not_read(normal, mask):
    """Each item has its own window, and NaN everywhere else."""
    compiled = fusec.compile(text(mask=mask, params="{softcap = 1.5}", heads=2))
    q, k, v = operands(normal, "f32", 3, 2, 3000, heads=2)
    ends = np.array([2, 1301, 2999]).reshape(3, 1, 1, 1) + np.arange(2)[:, None]
    seen = (np.arange(3000) < ends) & (np.arange(3000) >= ends - 1111)
    k, v = (np.where(seen.any(-2)[..., None], x, np.nan) for x in (k, v))
    hidden = {"f16": np.finfo(np.float16).min, "f32": np.float32(-np.inf)}
    given = np.where(seen, 0, hidden[mask]) if mask in hidden else seen
    assert_close(compiled(q, k, v, given), by_formula(q, k, v, seen, 1.5), 1e-5)


def test_a_score_can_outweigh_a_moderate_mask(normal):
    q, k, v = operands(normal, "f32", 1, 1, 900, heads=2)
    k[:, :, 800] = q[:, :, 0] * 1e4
    mask = np.where(np.arange(900) < 100, 0, -1e4).astype(np.float32).reshape(1, 1, 1, 900)
    compiled = fusec.compile(text(mask="f32", heads=2))
    assert_close(compiled(q, k, v, mask), v[:, :, 800:801])


@pytest.mark.parametrize("policy", ["profit", "all", "none"])
def test_keys_beyond_each_length_may_hold_anything(normal, policy):
    compiled = fusec.compile(text(mask="i32"), policy=policy)
    lengths = np.array([1, 700, 65], np.int32).reshape(3, 1, 1, 1)
    seen = np.arange(900) < lengths
    for queries in (1, 30):
        q, k, v = operands(normal, "f32", 3, queries, 900)
        k, v = (np.where(seen.mT, x, np.inf * x) for x in (k, v))
        with np.errstate(invalid="ignore"):
            assert_close(compiled(q, k, v, lengths), by_formula(q, k, v, seen), 1e-5)


@pytest.mark.parametrize("rule", ["masked", "undefined"])
def test_special_values_pass_through_the_parts(normal, rule):
    compiled = fusec.compile(text(mask="f32", params=f'{{zeroed_rows = "{rule}"}}', groups=1))
    arrays = [*operands(normal, "f32", 1, 1, 2000, groups=1), np.zeros((1, 1, 1, 2000), np.float32)]
    arrays[3][..., 300:1500] = -np.inf  # Some parts see nothing.
    for number, value in ((1, np.nan), (1, np.inf), (1, 1e4), (2, np.inf), (2, np.nan)):
        spoilt = [x.copy() for x in arrays]
        spoilt[number][0, 0, 1700, 3] = value
        check_against_reference(compiled, *spoilt)
    check_against_reference(compiled, *arrays[:3], np.full_like(arrays[3], -np.inf))


@pytest.mark.parametrize(("order", "bits"), [((0, 2, 1, 3), 128), ((0, 1, 3, 2), 256)])
def test_a_slice_of_a_cache_in_any_layout(normal, schedule_for, order, bits):
    schedule_for(bits)
    q, *cache = operands(normal, "f32", 2, 1, 800)
    k, v = (x.transpose(order).copy().transpose(order)[:, :, 3:650] for x in cache)
    assert_close(fusec.jit(nn.attention)(q, k, v), by_formula(q, k, v), 1e-5)


def test_repeated_heads_of_a_growing_cache(normal):
    @fusec.jit
    def step(past, new, q):
        cache = np.concatenate([past, new], 2)
        k = np.broadcast_to(cache[:, :, None], (1, 2, 3, *cache.shape[2:])).reshape(1, 6, -1, 40)
        return nn.attention(q, k, k), cache

    arrays = past, new, q = normal(1, 2, 600, 40), normal(1, 2, 1, 40), normal(1, 6, 1, 40)
    cache = np.concatenate([past, new], 2)
    assert_close(step(*arrays), (by_formula(q, cache, cache), cache), 1e-5)
    assert schedule(fusec.compile(step.ir(*arrays)), *arrays)[1] == cache.size


def test_the_pieces_of_a_concatenation_are_read_in_place(normal):
    @fusec.jit
    def joined(first, second, q, v):
        return nn.attention(q, np.concatenate([first, second], 2), v)

    q, k, v = operands(normal, "f32", 1, 2, 700)
    arrays = k[:, :, :333].copy(), k[:, :, 333:].copy(), q, v
    assert_close(joined(*arrays), by_formula(q, k, v), 1e-5)
    assert schedule(fusec.compile(joined.ir(*arrays)), *arrays)[1] < k.size // 4


@pytest.mark.parametrize("axes", [None, 1, -1])
def test_a_sum_of_the_result_waits_for_the_parts(normal, axes):
    arrays = operands(normal, "f32", 1, 1, 2000, groups=6)
    summed = fusec.jit(lambda q, k, v: nn.attention(q, k, v).sum(axes))
    np.testing.assert_allclose(summed(*arrays), by_formula(*arrays).sum(axes), atol=1e-5)


def test_bits_do_not_depend_on_the_threads():
    script = """
    import hashlib
    from fusec import nn
    x = np.random.default_rng(0).standard_normal((9000, 64), np.float32)
    print(hashlib.sha256(fusec.jit(nn.attention)(x[:1], x, x)).hexdigest())
    """
    assert run_python(script, FUSEC_NUM_THREADS="1") == run_python(script, FUSEC_NUM_THREADS="3")


def test_a_shared_bias_with_its_heads_innermost(normal):
    def biased(q, k, v, offset, table):
        return nn.attention(q, k + offset, v + offset, table.transpose(2, 0, 1))

    arrays = [*(normal(5, 3, 49, 24) for _ in range(3)), normal(24), normal(49, 49, 3)]
    assert_close(fusec.jit(biased)(*arrays), biased(*(x.astype(np.float64) for x in arrays)), 1e-5)
