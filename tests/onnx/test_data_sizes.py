"""Shapes, bounds and counts that come from data. One variant serves all their values."""

import itertools

import numpy as np
import pytest
from onnx_models import check, check_one_variant, model, peer
from support import record

import fusec
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.index import evaluate, names
from fusec.frontends.onnx import importer
from fusec.runtime.program import Program


def test_every_way_to_spell_a_new_shape(normal):
    source = model("g (float[n, 6] x, int64[3] shape) => (float[] y) { y = Reshape(x, shape) }")
    shapes = [(2, 2, 3), (0, -1, 2), (-1, 0, 1), (1, 12, 1), (0, 0, -1)]
    session = check_one_variant(
        source, *({"x": normal(2, 6), "shape": np.array(s)} for s in shapes)
    )
    for shape in [(5, 1, 1), (-1, 5, 1), (-2, 1, 6), (-1, -1, 2)]:
        with pytest.raises(fusec.FusecError, match="Reshape node 'y'"):
            session.run(None, {"x": normal(2, 6), "shape": np.array(shape)})


def test_the_fixed_sizes_of_a_shape_stay_fixed(normal):
    text = """g (float[n] x, int64[1] rows) => (float[] y) {
        shape = Concat<axis = 0>(rows, rest)
        y = Reshape(x, shape)
    }"""
    session = check_one_variant(model(text, rest=[-1, 2]), {"x": normal(12), "rows": np.array([3])})
    (result,) = session.general.compiled.executable.function.function_type.outputs
    assert result.get_shape()[2] == 2


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds(step, normal):
    text = (
        "g (float[n] x, int64[1] a, int64[1] b) => (float[] y) { y = Slice(x, a, b, zeros, step) }"
    )
    bounds = [-(1 << 63), -7, -4, -1, 0, 1, 3, 5, 1 << 62]
    calls = (
        {"x": normal(5), "a": np.array([a]), "b": np.array([b])}
        for a, b in itertools.product(bounds, bounds)
    )
    check_one_variant(model(text, zeros=[0], step=[step]), *calls)


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_widths_of_padding(mode, normal):
    text = (
        f'g (float[n, 4] x, int64[4] pads) => (float[] y) {{ y = Pad<mode = "{mode}">(x, pads) }}'
    )
    widths = [(0, 0, 0, 0), (1, 2, 0, 3), (-1, 0, 2, -1), (2, -1, 0, -2)]
    check_one_variant(model(text), *({"x": normal(3, 4), "pads": np.array(w)} for w in widths))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_widths_of_padding_on_many_axes(mode, normal):
    """Each axis's length has a name, so the formulas do not grow with the rank."""
    text = f"""g (float[2, 3, 2, 3, 4] x, int64[10] pads) => (float[] y) {{
        y = Pad<mode = "{mode}">(x, pads)
    }}"""
    run, x = fusec.onnx.Backend.prepare(model(text)).run, normal(2, 3, 2, 3, 4)
    for pads in np.random.default_rng(0).integers(4, size=(3, 2, 5)):
        np.testing.assert_array_equal(run([x, pads.ravel()])[0], np.pad(x, pads.T, mode))


@pytest.mark.parametrize(("name", "dtype"), [("int64", np.int64), ("float", np.float32)])
def test_ranges(name, dtype):
    text = f"g ({name} a, {name} b, {name} step) => ({name}[] y) {{ y = Range(a, b, step) }}"
    cases = [(0, 5, 1), (2, 9.5, 2.5), (10, 3, -3), (4, 4, 1), (5, 1, 2)]
    calls = [dict(zip(["a", "b", "step"], map(np.array, dtype(x)), strict=True)) for x in cases]
    with pytest.raises(fusec.FusecError, match="the step cannot be 0"):
        check_one_variant(model(text), *calls).run(None, calls[0] | {"step": np.zeros((), dtype)})


def test_sizes_from_data_broadcast_even_where_one_is_1():
    text = """g (float[n] a, float[n] b) => (float[] y) {
        some = Cast<to = 9>(a)
        others = Cast<to = 9>(b)
        left = Compress(a, some)
        right = Compress(b, others)
        y = Add(left, right)
    }"""
    pairs = [
        ([1, 0, 2], [0, 3, 4]),
        ([1, 0, 0], [5, 3, 4]),
        ([1, 2, 0], [0, 0, 4]),
        ([0] * 3, [0, 0, 4]),
    ]
    session = check_one_variant(
        model(text), *({"a": np.float32(a), "b": np.float32(b)} for a, b in pairs)
    )
    with pytest.raises(fusec.FusecError, match="Add node 'y': its inputs do not broadcast"):
        session.run(None, {"a": np.float32([1, 2, 0]), "b": np.float32([1, 2, 3])})


def test_two_counts_that_must_be_equal_are_checked():
    text = """g (float[n] a, float[n] b) => (float[] y) {
        left = NonZero(a)
        right = NonZero(b)
        both = Concat<axis = 0>(left, right)
        y = Cast<to = 1>(both)
    }"""
    calls = [
        {"a": np.float32(x), "b": np.float32(x[::-1])} for x in ([1, 0, 0], [1, 2, 0], [0] * 3)
    ]
    session = check_one_variant(model(text), *calls)
    with pytest.raises(fusec.FusecError, match="Concat node 'both': two sizes that must be equal"):
        session.run(None, {"a": np.float32([1, 2, 0]), "b": np.float32([1, 2, 3])})


def test_the_best_of_the_scores_that_pass_a_threshold(normal):
    text = """g (float[n] x) => (float[] best, int64[] where) {
        passes = Greater(x, zero)
        kept = Compress(x, passes)
        count = Shape(kept)
        k = Min(count, most)
        best, where = TopK(kept, k)
    }"""
    source = model(text, zero=np.float32(0), most=[5])
    check_one_variant(source, *({"x": normal(n)} for n in (40, 6)), {"x": -abs(normal(3))})


def test_expanding_tiling_and_splitting(normal):
    text = """g (float[3, 1] x, int64[2] shape, int64[2] parts) => (float[] a, float[] b) {
        wide = Expand(x, shape)
        tiled = Tile(wide, shape)
        a, b = Split<axis = 1>(tiled, parts)
    }"""
    cases = [([1, 2], [1, 3]), ([3, 1], [0, 1]), ([3, 3], [9, 0])]
    calls = ({"x": normal(3, 1), "shape": np.array(s), "parts": np.array(p)} for s, p in cases)
    check_one_variant(model(text), *calls)


def test_an_input_that_lists_axes_has_a_variant_for_each_value(normal):
    source = model("g (float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    session = check(source, *({"x": normal(2, 3), "axes": np.array([a])} for a in (0, 1, 0)))
    assert len(session._variants) == 2
    feeds = {"x": normal(2, 3), "axes": np.array([0])}
    session.run(None, feeds)
    feeds["axes"][0] = 1
    assert session.run(None, feeds)[0].shape == (2, 1)


@pytest.mark.parametrize(
    "node",
    [
        "ReduceMax(kept, zeros)",
        "Softmax<axis = 0>(kept)",
        "LayerNormalization(kept, scale)",
        "Gemm<transA = 1>(kept, kept)",
        "ReduceLogSumExp(kept, zeros)",
    ],
)
def test_no_row_may_be_kept(node, normal):
    text = f"""g (float[n, 3] x, bool[n] mask) => (float[] y) {{
        kept = Compress<axis = 0>(x, mask)
        y = {node}
    }}"""
    calls = ({"x": normal(4, 3), "mask": np.arange(4) < count} for count in (3, 0, 1))
    check_one_variant(model(text, zeros=[0], scale=normal(3)), *calls)


@pytest.mark.parametrize(("name", "dtype"), [("int64", np.int64), ("int32", np.int32)])
def test_a_backward_slice_to_the_largest_integer_runs_to_the_start(name, dtype, normal):
    text = f"g (float[n] x, {name}[1] b) => (float[] y) {{ y = Slice(x, back, b, zeros, back) }}"
    ends = [np.iinfo(dtype).max, np.iinfo(dtype).max - 1, (1 << 31) - 1, 1]
    source = model(text, back=dtype([-1]), zeros=dtype([0]))
    check_one_variant(source, *({"x": normal(5), "b": dtype([end])} for end in ends))


@pytest.mark.parametrize(
    ("name", "dtype", "cases"),
    [
        ("float", np.float32, [(0.1, 0.4, 0.1), (-0.1, 1, 0.1), (-1e-9, 1, 0.25)]),
        ("int64", np.int64, [(1 - 2**63, 2**63 - 1, 2**62), (2**63 - 1, 1 - 2**63, 1)]),
    ],
)
def test_the_length_of_a_range_is_neither_rounded_nor_wrapped(name, dtype, cases):
    text = f"g ({name} a, {name} b, {name} step) => ({name}[] y) {{ y = Range(a, b, step) }}"
    calls = [dict(zip(["a", "b", "step"], map(np.array, dtype(x)), strict=True)) for x in cases]
    check_one_variant(model(text), *calls)


@pytest.mark.parametrize(
    ("node", "rows", "sizes", "message"),
    [
        ("Reshape(x, sizes)", 0, [-1, -1], "only one size may be -1"),
        ("Reshape(x, sizes)", 0, [0, -1], "cannot be worked out beside one of 0"),
        ("Pad(x, sizes, , zeros)", 5, [-3, -3], "removes more elements than axis 0 has"),
        ('Pad<mode = "edge">(x, sizes, , zeros)', 5, [-5, 1], "needs an element along axis 0"),
    ],
)
def test_sizes_that_are_refused(node, rows, sizes, message, normal):
    source = model(f"g (float[n, 3] x, int64[2] sizes) => (float[] y) {{ y = {node} }}", zeros=[0])
    feeds = {"x": normal(rows, 3), "sizes": np.array(sizes)}
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        peer(source).run(None, feeds)
    with pytest.raises(fusec.FusecError, match=message):
        fusec.onnx.InferenceSession(source).run(None, feeds)


def test_an_innermost_axis_that_may_stretch_is_not_gathered(normal):
    text = """g (float[2, n] x, int64[1] end, float[2, m] w) => (float[] y) {
        part = Slice(x, zeros, end, ones)
        y = Add(part, w)
    }"""
    cases = [(20, 20), (1, 20), (20, 1), (0, 1), (1, 1)]
    calls = ({"x": normal(2, 30), "end": np.array([n]), "w": normal(2, m)} for n, m in cases)
    session = check_one_variant(model(text, zeros=[0], ones=[1]), *calls)
    assert "graph.gather" not in [
        op.name for op in session.general.compiled.executable.function.walk()
    ]


@pytest.mark.parametrize(
    "node",
    [
        "Resize(kept, , scales)",
        'Resize<mode = "linear">(kept, , scales)',
        "Hardmax(kept)",
        "ConvTranspose<strides = [2]>(kept, w)",
    ],
)
def test_no_column_may_be_kept(node, normal):
    text = f"""g (float[1, 2, n] x, bool[n] mask) => (float[] y) {{
        kept = Compress<axis = 2>(x, mask)
        y = {node}
    }}"""
    source = model(text, scales=np.float32([1, 1, 1.5]), w=normal(2, 2, 3))
    check_one_variant(
        source, *({"x": normal(1, 2, 5), "mask": np.arange(5) < n} for n in (4, 0, 2))
    )


def test_any_axis_of_either_operand_may_stretch_after_an_expand(normal):
    text = """g (float[a, b] x, int64[2] shape, float[c, d] w) => (float[] y) {
        wide = Expand(x, shape)
        y = Add(wide, w)
    }"""
    shapes = [(3, 70), (1, 70), (3, 1), (1, 1)]
    calls = (
        {"x": normal(*x), "shape": np.array(shape), "w": normal(*w)}
        for x, shape, w in itertools.product(shapes, repeat=3)
    )
    empty = {"x": normal(1, 70), "shape": np.array([0, 1]), "w": normal(1, 1)}
    check_one_variant(model(text), *calls, empty)


def test_a_wrong_guess_is_imported_once(monkeypatch):
    text = """g (float[n] a, float[n] b) => (int64[] y, int64[] z) {
        found = NonZero(a)
        y = Squeeze(found)
        others = NonZero(b)
        z = Squeeze(others)
    }"""
    made = record(monkeypatch, importer, "import_for")
    masks = [1, 1, 0], [0, 0, 1], [0, 0, 0], [0, 2, 0], [1, 2, 3]
    pairs = itertools.product(masks, masks)
    check(model(text), *({"a": np.float32(a), "b": np.float32(b)} for a, b in pairs))
    assert len(made) == 4


def test_a_branch_whose_rank_comes_from_data_is_imported_once_for_each_side(normal, monkeypatch):
    text = """g (float[n, 3] x) => (float[] y) {
        total = ReduceSum<keepdims = 0>(x)
        test = Greater(total, zero)
        y = If(test) <
            then_branch = yes () => (float[] a) { a = ReduceMax<keepdims = 0>(x, zeros) },
            else_branch = no () => (float[] b) { b = Neg(x) }
        >
    }"""
    made = record(monkeypatch, importer, "import_for")
    calls = ({"x": abs(normal(n, 3)) * (-1) ** n} for n in range(1, 8))
    check(model(text, zero=np.float32(0), zeros=[0]), *calls)
    assert len(made) == 2


def test_a_guess_that_the_model_cannot_follow_is_no_error(normal):
    text = """g (float[2, 3] x) => (float[] y) {
        total = ReduceSum<keepdims = 0>(x)
        test = Greater(total, zero)
        z = If(test) <
            then_branch = yes () => (float[] a) { a = Identity(total) },
            else_branch = no () => (float[] b) { b = Neg(x) }
        >
        y = ReduceSum(z, ones)
    }"""
    check(model(text, zero=np.float32(0), ones=[1]), {"x": -abs(normal(2, 3))})


def test_a_guess_may_differ_between_the_steps_of_a_loop(monkeypatch):
    text = """g (float[3, 2] x) => (int64[] y) {
        y = Scan(x) <num_scan_inputs = 1, body = step (float[2] row) => (int64[] rank) {
            found = NonZero(row)
            squeezed = Squeeze(found)
            shape = Shape(squeezed)
            rank = Size(shape)
        }>
    }"""
    made, feeds = (
        record(monkeypatch, importer, "import_for"),
        {"x": np.float32([[1, 1], [0, 1], [1, 1]])},
    )
    session, count = check(model(text), feeds), len(made)
    assert session.run(None, feeds)[0].tolist() == [1, 0, 1]
    assert len(made) == count


@pytest.mark.parametrize("axis", [0, 1])
def test_the_step_of_a_slice(axis, normal):
    text = """g (float[n, m] x, int64[1] a, int64[1] b, int64[1] step) => (float[] y) {
        y = Slice(x, a, b, axes, step)
    }"""
    bounds = [-(1 << 63), -7, -1, 0, 2, 5, (1 << 63) - 1]
    calls = [
        {"x": normal(5, 5), "a": np.array([a]), "b": np.array([b]), "step": np.array([step])}
        for a, b, step in itertools.product(bounds, bounds, [1, 2, -1, -3, 1 << 40])
    ]
    session = check_one_variant(model(text, axes=[axis]), *calls)
    with pytest.raises(fusec.FusecError, match="Slice node 'y': a step cannot be 0"):
        session.run(None, calls[0] | {"step": np.array([0])})


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_a_width_whose_sign_depends_on_a_size(mode, normal, monkeypatch):
    text = f"""g (float[n] x, float[9] table) => (float[] y) {{
        length = Shape(x)
        width = Sub(length, five)
        pads = Concat<axis = 0>(width, width)
        y = Pad<mode = "{mode}">(table, pads)
    }}"""
    compiles = record(monkeypatch, Program, "__init__")
    check(model(text, five=[5]), *({"x": normal(n), "table": normal(9)} for n in (8, 1, 4, 5, 6)))
    assert len(compiles) == 1


def test_the_step_between_frames(normal):
    text = "g (float[2, n, 1] x, int64 step) => (float[] y) { y = STFT(x, step, window) }"
    calls = ({"x": normal(2, n, 1), "step": np.array(s)} for n, s in [(40, 8), (16, 3), (33, 1)])
    check_one_variant(model(text, window=normal(16)), *calls)


def test_nonzero_of_any_density(target):
    source = model("g (float[n, m] x) => (int64[] y) { y = NonZero(x) }")
    draws = np.random.default_rng(0).random((37, 131), np.float32)
    sparse = [draws * (draws < density) for density in (0, 0.002, 0.1, 1)]
    ends = np.zeros((4, 16), np.float32)
    ends[0, :3] = ends[-1, -1] = np.nan
    check(source, *({"x": x} for x in (*sparse, ends, ends[1:, :5].copy())), target=target)


def test_nonzero_of_a_tensor_that_turns_out_empty():
    text = """g (float[n] x) => (int64[] y) {
        first = NonZero(x)
        y = NonZero(first)
    }"""
    check_one_variant(model(text), *({"x": np.float32(x)} for x in ([0, 0], [1, 0], [1] * 40)))


def test_nonzero_compacts_only_the_blocks_that_hold_something():
    session = fusec.onnx.InferenceSession(model("g (float[n] x) => (int64[] y) { y = NonZero(x) }"))
    function, _ = session.compiled_for({"x": np.ones(4, np.float32)})
    scans = [op.spec.size for op in function.executable.function.walk() if isinstance(op, CumSum)]
    sizes = {name: 100 if name[0] == "_" else 1_000_000 for x in scans for name in names(x)}
    assert 0 < sum(evaluate(size, sizes) for size in scans) < 100_000
