"""The ops of language models that onnxruntime's tools write, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import check, check_import, imported, peer, single_node
from support import assert_close

import fusec

N, K, BLOCK = 24, 80, 32
SHUFFLED = np.arange(K, dtype=np.int32) % 3


def random_bytes(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def n_bits(normal, bits=4, zeros=None, groups=None, dtype=np.float32, **attributes):
    count = -(-K // BLOCK)
    weights = {
        "b": random_bytes(N, count, BLOCK * bits // 8),
        "scales": (normal(N, count) / 2**bits).astype(dtype),
        "zeros": {
            None: None,
            "packed": random_bytes(N, -(-count * bits // 8)),
            "float": (normal(N, count) + 2 ** (bits - 1)).astype(dtype),
        }[zeros],
        "groups": groups,
        "bias": normal(N).astype(dtype),
    }
    feeds = {"x": normal(2, 3, K).astype(dtype)}
    attributes |= {"K": K, "N": N, "bits": bits, "block_size": BLOCK}
    return single_node("MatMulNBits", feeds | weights, feeds, **attributes), feeds


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_a_product_with_narrow_weights(normal, bits, zeros):
    check_import(*n_bits(normal, bits, zeros))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"zeros": "float"}, 1e-5),
        ({"zeros": "float", "groups": SHUFFLED}, 1e-5),
        ({"groups": SHUFFLED}, 1e-5),
        ({"groups": np.arange(K, dtype=np.int32) // BLOCK}, 1e-5),
        ({"dtype": np.float16}, 1e-2),
        ({"accuracy_level": 4}, 1e-4),
        ({"accuracy_level": 4, "zeros": "packed", "bits": 8}, 1e-4),
    ],
)
def test_the_options_of_that_product(normal, options, tolerance):
    check(*n_bits(normal, **options), tolerance=tolerance)


def test_packed_zero_points_follow_their_groups(normal):
    """onnxruntime ignores packed zero points beside g_idx, so it is given them as floats."""
    source, feeds = n_bits(normal, zeros="packed", groups=SHUFFLED)
    proto = onnx.load_from_string(source)
    (zeros,) = (x for x in proto.graph.initializer if x.name == "zeros")
    packed = onnx.numpy_helper.to_array(zeros)
    floats = np.float32(np.stack([packed & 15, packed >> 4], -1).reshape(N, -1)[:, :3])
    zeros.CopyFrom(onnx.numpy_helper.from_array(floats, "zeros"))
    (expected,) = peer(proto.SerializeToString()).run(None, feeds)
    assert_close(imported(source, feeds)[0], expected, 1e-5)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_a_product_with_a_codebook(normal, quant_type):
    feeds = {"x": normal(3, 21)}
    inputs = feeds | {"b": random_bytes(74), "scales": normal(10)}
    options = {"K": 21, "N": 7, "block_size": 16, "quant_type": quant_type}
    check(single_node("MatMulBnb4", inputs, feeds, **options), feeds)


def test_weights_of_the_wrong_size_are_named(normal):
    feeds = {"x": normal(2, 32)}
    inputs = feeds | {"b": random_bytes(4, 1, 8), "scales": normal(4)}
    with pytest.raises(fusec.FusecError, match=r"MatMulNBits.*B must have 4 rows of 16 elements"):
        imported(single_node("MatMulNBits", inputs, feeds, K=32, N=4, block_size=32), feeds)


def narrow(dtype, *shape):
    return random_bytes(*shape).astype(getattr(ml_dtypes, dtype))


@pytest.mark.parametrize(
    ("table", "zeros", "scales", "attributes"),
    [
        (random_bytes(5, 24), None, (5, 3), {}),
        (random_bytes(5, 24), random_bytes(5, 2), (5, 3), {}),
        (random_bytes(5, 12), random_bytes(5, 1), (5, 3), {"bits": 2}),
        (random_bytes(5, 2, 40), random_bytes(5, 2, 3), (5, 2, 3), {"bits": 8, "quantize_axis": 2}),
        (narrow("int4", 5, 40), None, (5, 3), {}),
        (narrow("uint4", 5, 35), narrow("uint4", 5, 3), (5, 3), {}),
        (narrow("int4", 20, 5), None, (2, 5), {"gather_axis": 1, "quantize_axis": 0}),
        (narrow("int4", 20, 3), narrow("int4", 2, 3), (2, 3), {"quantize_axis": 0}),
    ],
)
def test_gathering_quantised_rows(normal, table, zeros, scales, attributes):
    feeds = {"at": np.array([[4, 0, -1], [17, 2, -90]])}
    inputs = {"table": table, **feeds, "scales": normal(*scales), "zeros": zeros}
    source = single_node("GatherBlockQuantized", inputs, feeds, block_size=16, **attributes)
    check_import(source, feeds)


def with_narrow_weights(body, **weights):
    header = '<ir_version: 13, opset_import: ["" : 25]> g (float[n, 35] x) => (float[n, ?] y)'
    proto = onnx.parser.parse_model(f"{header} {{ {body} }}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return proto.SerializeToString()


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
@pytest.mark.parametrize(
    "body",
    [
        "m = DequantizeLinear<axis = 0, block_size = 16>(w, scales, zeros)\n y = MatMul(x, m)",
        "m = Cast<to = 1>(w)\n y = MatMul(x, m)",
        "q = QuantizeLinear(x, scale, zero)\n y = DequantizeLinear(q, scale, zero)",
        "k = Cast<to = 6>(x)\n q = CastLike(k, w)\n y = Cast<to = 1>(q)",
    ],
)
@pytest.mark.parametrize("columns", [7, 8])
def test_narrow_integers(normal, dtype, body, columns):
    source = with_narrow_weights(
        body,
        w=narrow(dtype, 35, columns),
        zeros=narrow(dtype, 3, columns),
        zero=np.ones((), getattr(ml_dtypes, dtype)),
        scales=normal(3, columns),
        scale=np.float32(0.3),
    )
    check_import(source, {"x": normal(2, 35) * 9}, 1e-4)


def test_narrow_integers_keep_their_type_as_they_move(normal):
    body = "z = Transpose(zero)\n q = QuantizeLinear(x, scale, z)\n y = Cast<to = 1>(q)"
    source = with_narrow_weights(body, zero=np.ones(1, ml_dtypes.int4), scale=np.float32([0.25]))
    (y,) = imported(source, {"x": (x := normal(2, 35) * 9)})
    assert_close(y, np.clip(np.rint(x * 4) + 1, -8, 7), 0)


def test_narrow_integers_are_refused_by_other_ops():
    source = with_narrow_weights("v = Add(w, w)\n y = Cast<to = 1>(v)", w=narrow("int4", 2, 2))
    with pytest.raises(fusec.FusecError, match="unsupported types: int4 in Add"):
        fusec.onnx.InferenceSession(source)


def angles(rows, count):
    turns = np.arange(rows)[:, None] * 10000.0 ** (-np.arange(count) / count)
    return {"cos": np.float32(np.cos(turns)), "sin": np.float32(np.sin(turns))}


@pytest.mark.parametrize(
    ("shape", "positions", "count", "attributes"),
    [
        ((2, 3, 32), [[0, 5, 2], [7, 8, 1]], 8, {}),
        ((2, 3, 32), [4], 8, {"interleaved": 1}),
        ((2, 3, 32), [4], 4, {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 2, 3, 16), [[0, 5, 2], [7, 8, 1]], 8, {"scale": 2.0}),
    ],
)
def test_rotary_embeddings(normal, shape, positions, count, attributes):
    feeds = {"x": normal(*shape), "at": np.array(positions)}
    source = single_node("RotaryEmbedding", feeds | angles(9, count), feeds, **attributes)
    check_import(source, feeds)
    with pytest.raises(IndexError, match="outside the tables"):
        imported(source, feeds | {"at": feeds["at"] + 3})


def grouped(normal, length, stops, past, total=None, packed=False, more=(), **attributes):
    """Returns a model with 4 heads of 16 in 2 groups, and its feeds."""
    batch = len(stops)
    inputs = {
        "q": normal(batch, length, 128 if packed else 64),
        "k": None if packed else normal(batch, length, 32),
        "v": None if packed else normal(batch, length, 32),
        "past_k": None if past is None else normal(batch, 2, past, 16),
        "past_v": None if past is None else normal(batch, 2, past, 16),
        "last": np.int32(stops) - 1,
        "total": np.array(total or max(stops), np.int32),
        **(angles(20, 8) if attributes.get("do_rotary") else {"cos": None, "sin": None}),
        **dict.fromkeys(
            ["at", "bias", "sinks", "k_scale", "v_scale", "q_norm", "k_norm", "counts"]
        ),
        **dict(more),
    }
    feeds = {name: x for name, x in inputs.items() if x is not None and name not in ("cos", "sin")}
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return single_node("GroupQueryAttention", inputs, feeds, 3, **attributes), feeds


def assert_valid_rows_agree(results, expected, feeds):
    """Compares all but the padding of the output and the unused rows of the caches."""
    assert [x.shape for x in results] == [x.shape for x in expected]
    for item, stop in enumerate(feeds["last"] + 1):
        count = feeds["counts"][item] if "counts" in feeds else stop
        assert_close(results[0][item, :count], expected[0][item, :count], 1e-5)
        for got, wanted in zip(results[1:], expected[1:], strict=True):
            assert_close(got[item, :, :stop], wanted[item, :, :stop], 1e-5)


STEPS = {
    "prompt": (5, [5, 3], 0),
    "prompt without a past": (5, [5, 5], None),
    "prompt in a buffer": (5, [5, 2], 9),
    "token": (1, [7, 4], 6),
    "token in a buffer": (1, [7, 4], 9),
    "further prompt": (3, [7], 4),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "do_rotary": 1, "scale": 0.3},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 2, "softcap": 0.7},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"more": {"sinks": np.float32([1, -2, 0, 3])}},
    ],
)
def test_grouped_attention(normal, step, options):
    source, feeds = grouped(normal, *STEPS[step], **options)
    assert_valid_rows_agree(imported(source, feeds), peer(source).run(None, feeds), feeds)


@pytest.mark.parametrize("step", STEPS)
def test_grouped_attention_with_positions_and_a_bias(normal, step):
    length, stops, _ = STEPS[step]
    more = {
        "at": np.int64(random_bytes(len(stops), length) % 9),
        "bias": normal(1, 4, length, max(stops)),
    }
    source, feeds = grouped(normal, *STEPS[step], more=more, do_rotary=1)
    assert_valid_rows_agree(imported(source, feeds), peer(source).run(None, feeds), feeds)


def test_grouped_attention_with_norms_of_its_heads(normal):
    """onnxruntime has those only on a GPU, so it is given heads that have had them."""
    source, feeds = grouped(normal, *STEPS["token"], do_rotary=1)
    norms, normed = {"q_norm": normal(16), "k_norm": normal(16)}, dict(feeds)
    for name in "qk":
        heads = feeds[name].reshape(-1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.5) * norms[f"{name}_norm"]
        normed[name] = heads.reshape(feeds[name].shape)
    fused, _ = grouped(normal, *STEPS["token"], more=norms, do_rotary=1, qk_norm_epsilon=0.5)
    assert_valid_rows_agree(imported(fused, feeds | norms), peer(source).run(None, normed), feeds)


def test_a_shared_cache_whose_total_length_is_fed(normal):
    source, feeds = grouped(normal, *STEPS["token in a buffer"], local_window_size=3)
    session, expected = fusec.onnx.InferenceSession(source), peer(source).run(None, feeds)
    binding = session.io_binding()
    binding.bind_output("y0")
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for output, name in {"y1": "past_k", "y2": "past_v"}.items():
        binding.bind_ortvalue_output(output, fusec.onnx.OrtValue.ortvalue_from_numpy(feeds[name]))
    session.run_with_iobinding(binding)
    results = binding.copy_outputs_to_cpu()[0], feeds["past_k"], feeds["past_v"]
    assert_valid_rows_agree(results, expected, feeds)
    binding.bind_cpu_input("total", np.array(10, np.int32))
    with pytest.raises(fusec.FusecError, match="longer than the input that it is bound to"):
        session.run_with_iobinding(binding)


def test_grouped_attention_of_padded_chunks(normal):
    more = {"counts": np.int32([3, 1, 0])}
    source, feeds = grouped(normal, 3, [7, 2, 5], 9, 9, more=more, do_rotary=1)
    assert_valid_rows_agree(imported(source, feeds), peer(source).run(None, feeds), feeds)


@pytest.mark.parametrize(("length", "stops"), [(1, [4, 7, 9]), (1, [6, 13]), (9, [9]), (4, [14])])
def test_a_cache_of_one_window(normal, length, stops):
    more = {"bias": normal(1, 1, length, max(stops))}
    options = {"local_window_size": 4, "sliding_window_cache": 1, "do_rotary": 1}
    source, feeds = grouped(normal, length, stops, 6, more=more, **options)
    held = np.array([stop if stop <= 6 else stop - 3 * -((6 - stop) // 3) for stop in stops])
    valid = {"last": held - 1, "counts": [length] * len(stops)}
    assert_valid_rows_agree(imported(source, feeds), peer(source).run(None, feeds), valid)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"last": np.int32([7, 1])}, "seqlens_k must be from 0"),
        ({"last": np.int32([-1, 1])}, "seqlens_k must be from 0"),
        ({"last": np.int32([7, 1]), "total": np.array(8, np.int32)}, "lacks some past tokens"),
    ],
)
def test_lengths_that_do_not_suit_the_cache(normal, wrong, message):
    source, feeds = grouped(normal, *STEPS["token"])
    with pytest.raises(fusec.FusecError, match=message):
        imported(source, feeds | wrong)


def multi_head(normal, shapes, outputs=1, **given):
    names = "q", "k", "v", "bias", "mask", "extra", "past_k", "past_v", "past_length"
    shapes = {"q": (2, 3, 8), "k": (2, 3, 8), "v": (2, 3, 8), **shapes}
    inputs = {x: normal(*shapes[x]) if shapes.get(x) else given.pop(x, None) for x in names}
    feeds = {name: x for name, x in inputs.items() if x is not None}
    return single_node("MultiHeadAttention", inputs, feeds, outputs, num_heads=2, **given), feeds


PAST = {"past_k": (2, 2, 4, 4), "past_v": (2, 2, 4, 4)}


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"bias": [24]}, {"unidirectional": 1, "outputs": 3}),
        ({"k": (2, 5, 8), "v": (2, 5, 6), "bias": [22]}, {"mask": np.int32([5, 2])}),
        ({"k": (2, 5, 8), "v": (2, 5, 8)}, {"unidirectional": 1}),
        ({"q": (2, 1, 8), "k": (2, 5, 8), "v": (2, 5, 8)}, {"unidirectional": 1}),
        ({"k": (2, 2, 5, 4), "v": (2, 2, 5, 4), "bias": [24]}, {"scale": 0.2}),
        ({**PAST, "extra": (1, 2, 3, 7)}, {"unidirectional": 1, "outputs": 3}),
        (PAST, {"mask": np.int32(random_bytes(2, 7) % 2), "outputs": 3}),
        ({}, {"mask": np.int32(random_bytes(2, 3, 3) % 2), "mask_filter_value": -2.0}),
    ],
)
def test_multi_head_attention(normal, shapes, options):
    check_import(*multi_head(normal, shapes, **options))


def test_multi_head_attention_of_packed_inputs(normal):
    """onnxruntime has these only on a GPU, so it is given the inputs apart."""
    source, feeds = multi_head(normal, {})
    (expected,) = peer(source).run(None, feeds)
    parts = [x.reshape(2, 3, 2, 4) for x in feeds.values()]
    for packed in ({"q": np.stack(parts, 3)}, {"q": feeds["q"], "k": np.stack(parts[1:], 3)}):
        (y,) = imported(single_node("MultiHeadAttention", packed, packed, num_heads=2), packed)
        assert_close(y, expected, 1e-5)


def test_attention_with_the_options_that_onnxruntime_has_only_on_a_gpu(normal):
    """The reference is the same layer as several nodes, with a cache that grows."""
    x, w, past, mask = normal(2, 3, 8), normal(8, 96), normal(2, 2, 2, 9, 16), random_bytes(2, 9, 9)
    mask = np.int32(mask % 4 > 0)
    parts = dict(zip("qkv", np.split(x @ w, 3, -1), strict=True))
    for name in "qk":
        inputs = {"x": parts[name], "at": np.array([4]), **angles(9, 8)}
        (parts[name],) = peer(single_node("RotaryEmbedding", inputs, {})).run(None, {})
    parts |= {"bias": None, "mask": mask[:, 4:7, :7], "extra": None}
    parts |= {"past_k": past[0, :, :, :4], "past_v": past[1, :, :, :4]}
    options = {"num_heads": 2, "unidirectional": 1}
    y, *present = peer(single_node("MultiHeadAttention", parts, {}, 3, **options)).run(None, {})

    feeds = {"x": x, "w": w, "bias": np.zeros(96, np.float32), "mask": mask[:, None], "past": past}
    inputs = feeds | {"extra": None, "past_length": np.array(4, np.int32)}
    feeds["past_length"] = inputs["past_length"]
    options |= {"do_rotary": 1, "past_present_share_buffer": 1}
    session = fusec.onnx.InferenceSession(single_node("Attention", inputs, feeds, 2, **options))
    got, cache = session.run(None, feeds)
    assert_close(got, y, 1e-4)
    assert_close(cache, np.concatenate([np.stack(present), past[..., 7:, :]], 3), 1e-5)
    with pytest.raises(fusec.FusecError, match="no room for the new tokens"):
        session.run(None, feeds | {"past_length": np.array(7, np.int32)})


def test_quantised_embeddings(normal):
    feeds = {"tokens": np.int32([[4, 1, 0], [1, 2, 3]])}
    shapes = {"words": (5, 8), "places": (4, 8), "kinds": None, "gamma": [8], "beta": [8]}
    inputs = {**feeds, "segments": None}
    inputs |= {name: shape and random_bytes(*shape) for name, shape in shapes.items()}
    inputs["mask"] = np.int32([[1, 1, 0], [1, 1, 1]])
    for suffix, value in {"scale": np.float32(0.02), "zero": np.uint8(120)}.items():
        inputs |= {f"{name}_{suffix}": shape and value for name, shape in shapes.items()}
    check_import(single_node("QEmbedLayerNormalization", inputs, feeds, 2), feeds, 1e-4)
