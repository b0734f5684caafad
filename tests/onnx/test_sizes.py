"""Symbolic sizes: one compile serves them all where it can, and the answer is right anyway."""

import itertools

import numpy as np
import pytest
from onnx_models import check, check_import, model
from support import record

import fusec
from fusec.dialects.function import entry_function
from fusec.frontends.onnx import importer
from fusec.frontends.onnx.importer import import_model
from fusec.runtime.program import Program


@pytest.fixture
def compiles(monkeypatch):
    return record(monkeypatch, Program, "__init__")


HEADS = """g (float[batch, length, 8] x) => (float[] y) {
    shape = Shape(x)
    batch = Gather(shape, zero)
    length = Gather(shape, one)
    batch1 = Unsqueeze(batch, zeros)
    length1 = Unsqueeze(length, zeros)
    target = Concat<axis = 0>(batch1, length1, split)
    heads = Reshape(x, target)
    wanted = Concat<axis = 0>(batch1, minus, ones, ones)
    is_kept = Equal(wanted, minus)
    filler = ConstantOfShape<value = int64[1] {1}>(four)
    stretch = Where(is_kept, filler, wanted)
    positions = Range(zero, length, one)
    real = Cast<to = 1>(positions)
    column = Unsqueeze(real, last_two)
    offsets = Expand(column, stretch)
    y = Add(heads, offsets)
}"""
NUMBERS = {"zero": 0, "one": 1, "zeros": [0], "ones": [1], "minus": [-1], "four": [4]}


def test_shape_arithmetic_leaves_no_ops_and_new_lengths_compile_nothing(normal, compiles):
    source = model(HEADS, split=[2, -1], last_two=[1, 2], **NUMBERS)
    check(source, *({"x": normal(*shape, 8)} for shape in [(2, 5), (1, 1), (3, 33), (1, 7)]))
    assert len(compiles) == 1
    left = {op.name for op in entry_function(import_model(source)).body.ops}
    assert left.isdisjoint({"graph.concat", "graph.select", "graph.eq", "graph.gather"})


DECODER = """g (float[b, new, 4] x, float[?, past, 4] old, float[rows, "past + 1"] mask)
    => (float[] y, float[] present) {
    present = Concat<axis = 1>(old, x)
    keys = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(x, keys)
    bias = Unsqueeze(mask, ones)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    y = MatMul(weights, present)
}"""


def test_a_decoder_compiles_once_for_no_past_and_once_for_any_other(normal, compiles):
    steps = [(2, 0, 5), (2, 5, 1), (2, 6, 1), (1, 7, 3), (3, 0, 2), (1, 1, 1)]
    calls = [
        {"x": normal(b, new, 4), "old": normal(b, past, 4), "mask": normal(b, past + new)}
        for b, past, new in steps
    ]
    check(model(DECODER, **NUMBERS), *calls)
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "dims", ["n, m] a, float[p, q", "n, m] a, float[n, m", "?, ?] a, float[?, ?"]
)
def test_a_size_that_turns_out_to_be_one_stretches(normal, dims):
    shapes = [
        ((3, 4), (3, 4)),
        ((3, 1), (3, 4)),
        ((1, 4), (5, 1)),
        ((2, 2), (2, 2)),
        ((0, 4), (1, 4)),
    ]
    source = model(f"g (float[{dims}] b) => (float[] y) {{ y = Add(a, b) }}")
    session = check(source, *({"a": normal(*a), "b": normal(*b)} for a, b in shapes))
    with pytest.raises(fusec.FusecError, match=r"Add node 'y'.*\[3, 4\] and \[2, 4\] do not"):
        session.run(None, {"a": normal(3, 4), "b": normal(2, 4)})


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_clamped_at_every_length(step):
    bounds = [-(1 << 62), -4, -1, 0, 1, 3, 1 << 62]
    text = "g (float[n] x) => (float[] y) { y = Slice(x, start, end, zeros, step) }"
    for start, end in itertools.product(bounds, bounds):
        source = model(text, start=[start], end=[end], step=[step], zeros=[0])
        session = fusec.onnx.InferenceSession(source)
        for length in (6, 0, 1, 2, 4):
            x = np.arange(length, dtype=np.float32)
            compiled, arguments = session.compiled_for({"x": x})
            # Unlike Python, ONNX moves a start that is before the first element onto it.
            first = 0 if start < -length else start
            np.testing.assert_array_equal(compiled.reference(*arguments), x[first:end:step])


def test_a_slice_by_a_size_is_clamped_too(normal):
    text = """g (float[n] x, float[m] table) => (float[] head, float[] tail) {
        length = Shape(x)
        head = Slice(table, zeros, length)
        back = Neg(length)
        tail = Slice(table, back, far)
    }"""
    calls = [{"x": normal(n), "table": normal(m)} for n, m in [(3, 5), (5, 5), (7, 5), (0, 5)]]
    check(model(text, zeros=[0], far=[1 << 40]), *calls)


def test_sizes_that_halve_and_double(normal):
    text = """g (float[1, 2, h, w] x) => (float[] y) {
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        large = Resize<mode = "linear">(small, , scales)
        y = Add(x, large)
    }"""
    source = model(text, scales=np.float32([1, 1, 2, 2]))
    session = check(source, {"x": normal(1, 2, 4, 6)}, {"x": normal(1, 2, 10, 2)})
    assert session.general is not None
    with pytest.raises(fusec.FusecError, match="do not broadcast"):
        session.run(None, {"x": normal(1, 2, 5, 6)})


def test_a_size_that_the_first_import_fixed_may_still_differ(normal):
    text = "g (float[n] x) => (float[] y) { a, b = Split<num_outputs = 2>(x) y = MatMul(a, w) }"
    check(model(text, w=normal(2, 5)), {"x": normal(4)}, {"x": normal(3)})


def test_sizes_that_pass_through_floats(normal):
    text = """g (float[n] x) => (float[] y) {
        shape = Shape(x)
        real = Cast<to = 1>(shape)
        root = Sqrt(real)
        side = Cast<to = 7>(root)
        square = Concat<axis = 0>(side, side)
        y = Reshape(x, square)
    }"""
    check(model(text), {"x": normal(9)}, {"x": normal(16)}, {"x": normal(9)})


BRANCH = """y = If(test) <
    then_branch = yes () => (float[] doubled) { doubled = Concat<axis = 0>(x, x) },
    else_branch = no () => (float[] negated) { negated = Neg(x) }
>"""


def test_a_branch_on_a_size_compiles_once(normal, compiles):
    text = f"g (float[n] x) => (float[] y) {{ n = Size(x) test = Greater(n, three) {BRANCH} }}"
    check(model(text, three=3), *({"x": normal(n)} for n in (2, 5, 3, 4, 9, 1)))
    assert len(compiles) == 1


def test_a_branch_on_an_input_compiles_once(normal, compiles):
    text = f"g (float[n] x, bool test) => (float[] y) {{ {BRANCH} }}"
    check(model(text), *({"x": normal(2 + n), "test": np.array(n % 2 == 0)} for n in range(5)))
    assert len(compiles) == 1


def test_a_branch_on_computed_values_is_checked_on_every_call(normal, compiles):
    text = f"""g (float[n] x) => (float[] y) {{
        total = ReduceSum<keepdims = 0>(x)
        test = Greater(total, zero)
        {BRANCH}
    }}"""
    calls = ({"x": abs(normal(4)) * sign} for sign in (1, -1, -1, 1, 1, -1))
    check(model(text, zero=np.float32(0)), *calls)
    assert len(compiles) == 1


def test_a_size_that_is_computed_from_values_is_symbolic_too(normal, compiles):
    text = """g (float[n, m] x) => (int64[] where, float[] picked) {
        positive = Relu(x)
        where = NonZero(positive)
        pairs = Transpose(where)
        picked = GatherND(x, pairs)
    }"""
    calls = [{"x": normal(*shape)} for shape in [(3, 4), (3, 4), (5, 9), (2, 7)]]
    session = check(model(text), *calls)
    assert [x.shape for x in session.run(None, {"x": -abs(normal(3, 4))})] == [(2, 0), (0,)]
    assert len(compiles) == 1


def test_a_shape_given_as_an_input_may_be_changed_in_place(normal):
    source = model("g (float[12] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    session, feeds = (
        fusec.onnx.InferenceSession(source),
        {"x": normal(12), "shape": np.array([3, 4])},
    )
    assert session.run(None, feeds)[0].shape == (3, 4)
    feeds["shape"][:] = 6, -1
    assert session.run(None, feeds)[0].shape == (6, 2)


def test_an_input_of_undeclared_rank(normal):
    source = model("g (float[] x) => (float[] y) { y = Softmax(x) }")
    check(source, {"x": normal(3)}, {"x": normal(2, 3, 4)})


def test_a_size_that_is_solved_is_substituted_without_starting_again(normal, monkeypatch):
    builds = record(monkeypatch, importer._Importer, "build")
    feeds = {"x": normal(2, 3, 4), "old": normal(2, 5, 4), "mask": normal(2, 8)}
    check_import(model(DECODER, **NUMBERS), feeds)
    assert len(builds) == 1


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_margins_are_slices_unless_they_are_wider_than_the_axis(mode, normal):
    source = model(f'g (float[n] x) => (float[] y) {{ y = Pad<mode = "{mode}">(x, w) }}', w=[3, 2])
    session = fusec.onnx.InferenceSession(source)
    assert "graph.gather" not in str(session.general.compiled.executable.function)
    for x in map(normal, (9, 4, 3, 2, 1)):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.pad(x, (3, 2), mode))


def test_padding_to_a_multiple_compiles_once(normal, compiles):
    text = """g (float[n] x) => (float[] y) {
        length = Shape(x)
        negated = Neg(length)
        missing = Mod(negated, four)
        pads = Concat<axis = 0>(zeros, missing)
        y = Pad<mode = "reflect">(x, pads)
    }"""
    check(model(text, **NUMBERS), *({"x": normal(n)} for n in (5, 8, 7, 12)))
    assert len(compiles) == 1


def test_a_size_that_the_first_import_fixed_wrongly_is_no_error(normal):
    text = """g (float[n] x) => (float[] y, float[] z) {
        a, b = Split<num_outputs = 2>(x)
        y = Add(b, two)
        z = Add(x, five)
    }"""
    check(model(text, two=normal(2), five=normal(5)), {"x": normal(5)})
