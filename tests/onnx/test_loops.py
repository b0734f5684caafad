"""Loop, Scan, If and the recurrent layers, which become the IR's own loops and branches."""

import pickle

import numpy as np
import pytest
from onnx_models import check, check_one_variant, model, peer
from support import assert_close

import fusec
from fusec.cli.main import main

RUNNING_TOTAL = """g (float[n, 3] x) => (float[] last, float[] every) {
    shape = Shape<end = 1>(x)
    count = Squeeze(shape)
    last, every = Loop(count, yes, start) <
        body = step (int64 i, bool go, float[3] total) => (bool more, float[3] sum, float[3] seen) {
            more = Identity(go)
            row = Gather(x, i)
            sum = Add(total, row)
            seen = Tanh(sum)
        }
    >
}"""


def op_names(session):
    return [op.name for op in session.general.compiled.executable.function.walk()]


def test_a_loop_over_a_size_serves_every_length(normal):
    source = model(RUNNING_TOTAL, yes=True, start=normal(3))
    session = check_one_variant(source, *({"x": normal(n, 3)} for n in (4, 1, 1500)))
    assert op_names(session).count("scf.for") == 1
    last, every = session.run(None, {"x": normal(0, 3)})
    assert (last.shape, every.shape) == ((3,), (0, 3))


def test_a_loop_on_a_gpu(normal, gpu):
    check(model(RUNNING_TOTAL, yes=True, start=normal(3)), {"x": normal(2, 3)}, target="cuda")


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_of_any_length_among_other_ops(op, gates, normal):
    text = f"""g (float[t, n, 3] x, int32[n] lengths) => (float[] y, float[] last) {{
        before = Sigmoid(x)
        both, last = {op}<hidden_size = 3, direction = "bidirectional">(before, w, r, b, lengths)
        summed = ReduceSum<keepdims = 0>(both, one)
        y = Add(summed, before)
    }}"""
    weights = {"w": normal(2, 3 * gates, 3), "r": normal(2, 3 * gates, 3) / 3}
    source = model(text, **weights, b=normal(2, 6 * gates), one=[1])
    calls = [{"x": normal(t, 2, 3), "lengths": np.int32([t, 2])} for t in (3, 70)]
    report = check_one_variant(source, *calls).explain(calls[0])
    assert [kernel.number for kernel in report.kernels] == list(range(len(report.kernels)))
    assert any("Sigmoid node 'before'" in kernel.nodes for kernel in report.kernels)


def test_scans_nest_and_run_along_any_axis_in_either_direction(normal):
    text = """g (float[m, n] x) => (float[] total, float[] y) {
        total, y = Scan(zero, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = columns (float s, float[] column) => (float t, float[] made) {
                t, made = Scan(s, column) <
                    num_scan_inputs = 1, scan_output_directions = [1],
                    body = items (float a, float item) => (float b, float c) { b = Add(a, item) c = Sin(b) }
                >
            }
        >
    }"""
    check_one_variant(model(text, zero=np.float32(0)), {"x": normal(3, 4)}, {"x": normal(2, 5)})


@pytest.mark.parametrize(("length", "loops"), [(2, 0), (37, 1)])
def test_only_a_very_short_fixed_length_is_unrolled(length, loops, normal):
    text = f'g (float[{length}, 2, 3] x) => (float[] y, float[] h) {{ y, h = RNN<hidden_size = 3, direction = "reverse">(x, w, r) }}'
    source = model(text, w=normal(1, 3, 3), r=normal(1, 3, 3) / 3)
    assert (
        op_names(check_one_variant(source, {"x": normal(length, 2, 3)})).count("scf.for") == loops
    )


COUNTDOWN = """g (float[n] x, int64 limit, bool go) => (float[] last, float[] every) {
    last, every = Loop(limit, go, x) <
        body = step (int64 i, bool go_on, float[] a) => (bool more, float[] b, float[] row) {
            b = Sub(a, one)
            top = ReduceMax<keepdims = 0>(b)
            more = Greater(top, one)
            row = Neg(b)
        }
    >
}"""


def countdown(top, limit=2**63 - 1, go=True):
    return {"x": np.float32([1, top]), "limit": np.array(limit), "go": np.array(go)}


def test_a_loop_that_ends_on_data_stacks_any_number_of_rows():
    source = model(COUNTDOWN, one=np.float32(1))
    calls = [*map(countdown, (0, 17, 18, 33, 34, 5000)), countdown(99, limit=20)]
    session = check_one_variant(source, *calls)
    for feeds in (countdown(9, limit=0), countdown(9, limit=-1), countdown(9, go=False)):
        last, every = session.run(None, feeds)
        assert (last.tolist(), every.shape) == ([1, 9], (0, 2))


def test_a_size_may_come_from_a_loop():
    text = """g (float[n] x) => (float[] y) {
        last = Loop(, yes, x) <
            body = step (int64 i, bool go, float[] a) => (bool more, float[] b) {
                b = Mul(a, half)
                top = ReduceMax<keepdims = 0>(b)
                more = Greater(top, half)
            }
        >
        large = Greater(last, quarter)
        y = Compress(last, large)
    }"""
    source = model(text, yes=True, half=np.float32(0.5), quarter=np.float32(0.25))
    check_one_variant(source, {"x": np.float32([1, 9, 8])}, {"x": np.float32([70, 70, 69, 1e30])})


def test_a_carried_tensor_may_grow_and_keeps_its_other_sizes(normal):
    text = """g (float[b, 1] x, int64 count) => (float[] y, float[] totals) {
        grown, totals = Loop(count, yes, x) <
            body = step (int64 i, bool go, float[] a) => (bool more, float[] c, float[] total) {
                more = Identity(go)
                total = ReduceMean<keepdims = 1>(a, ones)
                next = Cos(total)
                c = Concat<axis = 1>(a, next)
            }
        >
        y = Add(grown, x)
    }"""
    calls = [{"x": normal(b, 1), "count": np.array(n)} for b, n in [(2, 3), (1, 1), (3, 1100)]]
    assert "graph.gather" not in op_names(
        check_one_variant(model(text, yes=True, ones=[1]), *calls)
    )


def test_rows_whose_shape_comes_from_data(normal):
    text = """g (float[n, 4] x, int64 count) => (float[] rows) {
        rows = Loop(count, yes) <
            body = step (int64 i, bool go) => (bool more, float[] row) {
                more = Identity(go)
                whole = Gather(x, i)
                positive = Greater(whole, zero)
                row = Compress(whole, positive)
            }
        >
    }"""
    feeds = {"x": np.float32([[1, 0, 2, 0], [0, 0, 3, 4], [5, 6, 7, 0]]), "count": np.array(2)}
    session = check_one_variant(model(text, yes=True, zero=np.float32(0)), feeds)
    with pytest.raises(fusec.FusecError, match=r"Loop node 'rows': .* rows of different shapes"):
        session.run(None, feeds | {"count": np.array(3)})


def test_a_sequence_that_grows_at_its_front_is_unrolled(normal):
    text = """g (float[2] x, int64 count) => (float[] y) {
        empty = SequenceEmpty()
        items = Loop(count, yes, empty) <
            body = step (int64 i, bool go, seq(float[]) a) => (bool more, seq(float[]) b) {
                more = Identity(go)
                b = SequenceInsert(a, x, zero)
            }
        >
        y = ConcatFromSequence<axis = 0>(items)
    }"""
    session = check(
        model(text, yes=True, zero=0), *({"x": normal(2), "count": np.array(n)} for n in (3, 5))
    )
    with pytest.raises(fusec.FusecError, match="more than 1024 steps that have to be unrolled"):
        session.run(None, {"x": normal(2), "count": np.array(10**6)})


APPENDING = """g (float[2, n] x) => (float[] y, float[] every) {
    start = SequenceConstruct(x)
    items, last, every = Loop(, yes, start, x) <
        body = step (int64 i, bool go, seq(float[]) s, float[] a) => (bool more, seq(float[]) t, float[] b, float[] top) {
            b = Sub(a, one)
            t = SequenceInsert(s, b)
            top = ReduceMax<keepdims = 0>(b)
            more = Greater(top, one)
        }
    >
    longer = SequenceInsert(items, x)
    y = %s
}"""


@pytest.mark.parametrize(
    "reader",
    [
        "ConcatFromSequence<axis = -1>(longer)",
        "ConcatFromSequence<axis = 1, new_axis = 1>(longer)",
        "SequenceAt(longer, back)",
    ],
)
def test_a_sequence_that_a_loop_appends_to_is_a_stack(reader, normal):
    source = model(APPENDING % reader, yes=True, one=np.float32(1), back=-2)
    check_one_variant(source, {"x": normal(2, 3)}, {"x": normal(2, 1) + 1100})


def test_any_other_use_of_such_a_sequence_unrolls_its_loop(normal):
    text = (APPENDING % "SequenceAt(fewer, back)").replace(
        "    y =", "fewer = SequenceErase(items) y ="
    )
    check(model(text, yes=True, one=np.float32(1), back=-2), {"x": normal(2, 3) + 4})


def test_a_loop_whose_counter_is_an_axis_is_unrolled(normal):
    text = """g (float[2, 3, 4] x) => (float[] y) {
        y = Loop(three, yes, x) <
            body = step (int64 i, bool go, float[] a) => (bool more, float[] b) {
                more = Identity(go)
                b = CumSum(a, i)
            }
        >
    }"""
    assert "scf.for" not in op_names(check(model(text, yes=True, three=3), {"x": normal(2, 3, 4)}))


def test_branches_of_different_ranks_are_decided_at_compile_time(normal):
    text = """g (float[n, 3] x) => (float[] y) {
        shape = Shape<end = 1>(x)
        test = Equal(shape, ones)
        y = If(test) <
            then_branch = yes () => (float[] a) { a = Squeeze(x, zeros) },
            else_branch = no () => (float[] b) { b = Identity(x) }
        >
    }"""
    session = check(model(text, ones=[1], zeros=[0]), *({"x": normal(n, 3)} for n in (2, 1, 5, 1)))
    assert len(session._variants) == 2


def test_each_step_draws_its_own_noise_in_a_saved_model(tmp_path):
    text = """g (float[n] x) => (float[] rows) {
        rows = Loop(three, yes) <
            body = step (int64 i, bool go) => (bool more, float[] row) {
                more = Identity(go)
                row = RandomNormalLike(x)
            }
        >
    }"""
    (path := tmp_path / "m.onnx").write_bytes(model(text, three=3, yes=True))
    for words in (["run", "--check"], ["optimize", "-o", tmp_path / "saved"]):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, words), str(path)])
    saved, x = fusec.compile(tmp_path / "saved"), np.zeros(100_000, np.float32)
    np.testing.assert_allclose(np.cov([*saved(x), *saved(x)]), np.eye(6), atol=0.03)


def test_the_commands_saving_and_pickling(tmp_path, capsys):
    (path := tmp_path / "m.onnx").write_bytes(source := model(COUNTDOWN, one=np.float32(1)))
    np.savez(inputs := tmp_path / "in.npz", **(feeds := countdown(40)))
    commands = ["run", path, inputs, "--check"], ["explain", path, "--dot"], ["bench", path, inputs]
    for words in (*commands, ["optimize", path, "-o", tmp_path / "saved"]):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, words)])
    assert "check passed" in capsys.readouterr().out
    expected = tuple(peer(source).run(None, feeds))
    for function in (fusec.compile(tmp_path / "saved"), fusec.compile(path)):
        assert_close(pickle.loads(pickle.dumps(function))(*feeds.values()), expected)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_sequences_of_no_steps_and_of_impossible_lengths(op, gates, normal):
    text = f"""g (float[t, 2, 3] x, int32[2] lengths) => (float[] y, float[] last) {{
        y, last = {op}<hidden_size = 3>(x, w, r, , lengths, h)
    }}"""
    source = model(text, w=normal(1, 3 * gates, 3), r=normal(1, 3 * gates, 3), h=normal(1, 2, 3))
    session = check_one_variant(source, {"x": normal(4, 2, 3), "lengths": np.int32([2, 0])})
    for lengths in ([5, 1], [1, -1]):
        with pytest.raises(fusec.FusecError, match="a sequence's length is negative, or more"):
            session.run(None, {"x": normal(4, 2, 3), "lengths": np.int32(lengths)})


@pytest.mark.parametrize("more", ["Identity(go)", "Less(i, last)"])
def test_rows_that_are_sliced_by_the_counter_are_written_in_place(more, normal):
    text = f"""g (float[n] x, int64 count) => (float[] rows) {{
        rows = Loop(count, yes) <
            body = step (int64 i, bool go) => (bool more, float[] row) {{
                more = {more}
                start = Unsqueeze(i, zeros)
                end = Add(start, width)
                row = Slice(x, start, end)
            }}
        >
    }}"""
    source = model(text, yes=True, zeros=[0], width=[4], last=40)
    calls = ({"x": normal(60), "count": np.array(n)} for n in (1, 2, 18, 50))
    session = check_one_variant(source, *calls)
    assert "graph.update_slice" in op_names(session)
    assert len(session.run(None, {"x": normal(60), "count": np.array(0)})[0]) == 0
    with pytest.raises(fusec.FusecError, match="rows of different shapes"):
        session.run(None, {"x": normal(6), "count": np.array(5)})


def test_a_step_may_read_the_last_item_of_its_sequence(normal):
    text = """g (float[n] x, int64 count) => (float[] y, float[] total, float[] rows) {
        start = SequenceConstruct(x)
        items, total, rows = Loop(count, yes, start, x) <
            body = step (int64 i, bool go, seq(float[]) s, float[] a) => (bool more, seq(float[]) t, float[] b, float[] old) {
                more = Identity(go)
                old = SequenceAt(s, back)
                new = Cos(old)
                t = SequenceInsert(s, new)
                newest = SequenceAt(t, back)
                b = Max(a, newest)
            }
        >
        y = ConcatFromSequence<axis = 0, new_axis = 1>(items)
    }"""
    calls = ({"x": normal(3), "count": np.array(n)} for n in (1, 4, 1100))
    check_one_variant(model(text, yes=True, back=-1), *calls)


def test_unbinding_and_mapping_a_sequence(normal):
    text = """g (float[4, 3] x, float[3] w, int64 at) => (float[] y) {
        rows = SplitToSequence<keepdims = 0>(x, one)
        sums = SequenceMap(rows, w, rows) <
            body = each (float[] a, float[] b, float[] c) => (float[] d) { d = Sum(a, b, c) }
        >
        y = SequenceAt(sums, at)
    }"""
    feeds = {"x": normal(4, 3), "w": normal(3)}
    session = check(model(text, one=1), *(feeds | {"at": np.array(at)} for at in (1, -4)))
    with pytest.raises(fusec.FusecError, match="SequenceAt node 'y'"):
        session.run(None, feeds | {"at": np.array(4)})


FRAMES = """g (float[n] x, int64 count, bool wanted) => (float[] y) {
    empty = SequenceEmpty()
    items = Loop(count, yes, empty) <
        body = step (int64 i, bool go, seq(float[]) s) => (bool more, seq(float[]) t) {
            more = Identity(go)
            start = Unsqueeze(i, zeros)
            end = Add(start, width)
            frame = Slice(x, start, end)
            t = SequenceInsert(s, frame)
        }
    >
    y = If(wanted) <
        then_branch = a () => (float[] b) { b = ConcatFromSequence<axis = 0, new_axis = %d>(items) },
        else_branch = c () => (float[] d) { d = %s }
    >
}"""


def test_items_that_could_differ_in_length_are_a_stack_if_they_get_stacked(normal):
    def feeds(length, count, wanted=True):
        return {"x": normal(length), "count": np.array(count), "wanted": np.array(wanted)}

    weights = {"yes": True, "zeros": [0], "width": [4]}
    source = model(FRAMES % (1, "Unsqueeze(x, zeros)"), **weights)
    session = check_one_variant(source, feeds(9, 3), feeds(1200, 1100), feeds(5, 4, wanted=False))
    with pytest.raises(fusec.FusecError, match="ConcatFromSequence node 'b'"):
        session.run(None, feeds(5, 4))
    check_one_variant(model(FRAMES % (0, "Identity(x)"), **weights), feeds(5, 4))


OVER_PARTS = """g (float[n, m] x, int64[%s] split) => (float[] y) {
    parts = %s
    count = SequenceLength(parts)
    y = Loop(count, yes) <
        body = step (int64 i, bool go) => (bool more, float total) {
            more = Identity(go)
            part = SequenceAt(parts, i)
            waves = Sin(part)
            total = ReduceSum<keepdims = 0>(waves)
        }
    >
}"""


@pytest.mark.parametrize(
    "node",
    [
        "SplitToSequence<keepdims = 0>(x)",
        "SplitToSequence<axis = 1>(x)",
        "SplitToSequence(x, three)",
        "SplitToSequence(x, split)",
    ],
)
def test_a_loop_over_the_parts_of_a_tensor_stays_a_loop(node, normal):
    source = model((OVER_PARTS % ("", node)).replace("int64[]", "int64"), yes=True, three=3)
    calls = ({"x": normal(n, 5), "split": np.array(n % 3 + 1)} for n in (7, 1, 6, 1100))
    assert "scf.for" in op_names(check_one_variant(source, *calls))


@pytest.mark.parametrize("count", ["3", "k"])
def test_a_loop_over_parts_of_listed_lengths_stays_a_loop(count, normal):
    source = model(OVER_PARTS % (count, "SplitToSequence(x, split)"), yes=True)
    calls = [{"x": normal(sum(s), 2), "split": np.array(s)} for s in ([1, 4, 2], [3, 0, 1])]
    session = check_one_variant(source, *calls)
    with pytest.raises(fusec.FusecError, match="SplitToSequence node 'parts'"):
        session.run(None, calls[0] | {"split": np.array([1, 1, 1])})


def test_maps_over_the_rows_of_a_tensor_are_loops(normal):
    text = """g (float[n, 3] x) => (float[] y, float[] last) {
        rows = SplitToSequence<keepdims = 0>(x)
        waves = SequenceMap(rows) <body = f (float[] a) => (float[] b) { b = Sin(a) }>
        sums = SequenceMap(waves, rows) <
            body = h (float[] c, float[] d) => (float[] e) { e = Add(c, d) }
        >
        y = ConcatFromSequence<axis = 0>(sums)
        last = SequenceAt(rows, back)
    }"""
    check_one_variant(model(text, back=-1), *({"x": normal(n, 3)} for n in (4, 1, 1100)))


def test_a_fed_position_among_items_of_one_shape(normal):
    text = """g (float[n] a, float[n] b, int64 at) => (float[] y) {
        items = SequenceConstruct(a, b)
        y = SequenceAt(items, at)
    }"""
    calls = [{"a": normal(3), "b": normal(3), "at": np.array(at)} for at in (0, 1, -1, -2)]
    session = check_one_variant(model(text), *calls)
    with pytest.raises(fusec.FusecError, match="the position is outside the sequence"):
        session.run(None, calls[0] | {"at": np.array(-3)})


@pytest.mark.parametrize("axis", [0, -1])
def test_parts_of_different_lengths_are_joined_in_a_loop(axis, normal):
    text = f"""g (float[n, m] x) => (float[] y, float[] z, int64 count) {{
        parts = SplitToSequence<axis = {axis}>(x, three)
        shares, waves = SequenceMap(parts) <body = f (float[] a) => (float[] b, float[] c) {{
            b = Softmax<axis = {axis}>(a)
            c = Sin(a)
        }}>
        y = ConcatFromSequence<axis = {axis}>(shares)
        longer = SequenceInsert(waves, x)
        z = ConcatFromSequence<axis = {axis}>(longer)
        count = SequenceLength(longer)
    }}"""
    shapes = [(7, 8), (1, 1), (6, 6), (4000, 2), (2, 4000)]
    check_one_variant(model(text, three=3), *({"x": normal(*shape)} for shape in shapes))


def test_items_that_could_differ_along_two_axes_are_guessed_not_to(normal):
    text = (FRAMES % (1, "Unsqueeze(x, zeros)")).replace("float[n] x", "float[n, m] x")
    text = text.replace("start = Unsqueeze(i, zeros)", "start = Expand(i, two)")
    source = model(text, yes=True, zeros=[0], two=[2], width=[4, 3])
    calls = [
        {"x": normal(n, 9), "count": np.array(4), "wanted": np.array(n > 5)} for n in (9, 5, 8, 5)
    ]
    assert len(check(source, *calls)._variants) == 2


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_loop_may_append_empty_items_or_none(new_axis):
    text = f"""g (float[n, 3] x, float[2] head, int64 count) => (float[] y) {{
        start = SequenceConstruct(head)
        items = Loop(count, yes, start) <
            body = step (int64 i, bool go, seq(float[]) s) => (bool more, seq(float[]) t) {{
                more = Identity(go)
                row = Gather(x, i)
                is_kept = Cast<to = 9>(row)
                kept = Compress(row, is_kept)
                t = SequenceInsert(s, kept)
            }}
        >
        y = ConcatFromSequence<axis = 0, new_axis = {new_axis}>(items)
    }}"""
    feeds = {
        "x": np.float32([[1, 0, 2], [0, 3, 4], [0, 0, 0], [5, 6, 7]]),
        "head": np.float32([8, 9]),
    }
    calls = (feeds | {"count": np.array(n)} for n in range(3 if new_axis else 5))
    check_one_variant(model(text, yes=True), *calls)


def test_a_stack_of_no_steps_keeps_its_rows_shape(normal):
    text = """g (int64 count, float[n, 2] x) => (float[] y, int64[] found, float[] mean) {
        y, found = Loop(count, yes) <
            body = step (int64 i, bool go) => (bool on, float[] row, int64[] at) {
                on = Identity(go)
                number = Cast<to = 1>(i)
                row = Add(x, number)
                at = NonZero(row)
            }
        >
        mean = ReduceMean<keepdims = 0>(y, first)
    }"""
    session = fusec.onnx.InferenceSession(model(text, yes=True, first=[0]))
    y, found, mean = session.run(None, {"count": np.array(0), "x": normal(3, 2)})
    assert (y.shape, found.shape) == ((0, 3, 2), (0, 2, 0))
    np.testing.assert_array_equal(mean, np.full((3, 2), np.nan, np.float32), strict=True)
