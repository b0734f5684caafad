"""The session's interface, the files that it reads, and the commands."""

import gc
import io
import os
import pickle
import queue
import sys
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_models import check, model, peer
from support import assert_close, run_python

import fusec
from fusec import progress
from fusec.cli.main import main
from fusec.dialects.graph.parameters import bind, store_of
from fusec.dialects.parsing import parse
from fusec.frontends.onnx import reader
from fusec.frontends.onnx.importer import import_model
from fusec.onnx import Backend, InferenceSession
from fusec.runtime.cuda import devices

LOOKUP = """g (int64[batch, length] ids, float[?, 8] extra) => (float[batch, length, 8] y, float[1, 8] z) {
    [embed] rows = Gather(table, ids)
    [squash] y = Tanh(rows)
    z = ReduceMax(extra, zeros)
}"""


@pytest.fixture
def lookup(normal):
    return model(LOOKUP, table=normal(100, 8), zeros=[0])


@pytest.fixture
def feeds(normal):
    return {"ids": np.array([[3, 99, -1]]), "extra": normal(2, 8)}


def test_inputs_and_outputs_are_described_and_chosen_as_in_onnxruntime(lookup, feeds):
    ours, theirs = check(lookup, feeds), peer(lookup)
    for method in ("get_inputs", "get_outputs"):
        described = (
            [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs)
        )
        assert next(described) == next(described)
    assert_close(tuple(ours.run(["z", "y"], feeds)), tuple(theirs.run(["z", "y"], feeds)))
    assert_close(ours.run(["y"], feeds | {"ids": [[3, 99, -1]]})[0], theirs.run(["y"], feeds)[0])


def test_the_other_calls_of_onnxruntime(lookup, feeds):
    proto = onnx.load_from_string(lookup)
    proto.producer_name, proto.doc_string, proto.graph.doc_string = "maker", "whole", "graph"
    onnx.helper.set_model_props(proto, {"names": "{0: 'cat'}"})
    ours, theirs = InferenceSession(proto), peer(proto.SerializeToString())
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    ours.set_providers(["CPUExecutionProvider"])
    assert ours.get_provider_options() == {"CPUExecutionProvider": {}}

    done = queue.Queue()
    ours.run_async(["y"], feeds, lambda *given: done.put(given), "mine")
    (y,), *rest = done.get(timeout=120)
    assert_close(y, theirs.run(["y"], feeds)[0])
    ours.run_async(None, {}, lambda *given: done.put(given), 2)
    assert (rest, done.get(timeout=120)) == (["mine", ""], ([], 2, "the feeds lack 'ids', 'extra'"))


def test_a_session_of_fixed_shapes_lets_go_of_the_weights_in_its_bytes(normal, monkeypatch):
    source = model(
        "g (float[8, 600] x) => (float[8, 600] y) { y = MatMul(x, w) }", w=normal(600, 600)
    )
    originals, hold = [], reader.in_memory
    monkeypatch.setattr(
        reader, "in_memory", lambda n, x: originals.append(weakref.ref(x)) or hold(n, x)
    )
    session = check(source, feeds := {"x": normal(8, 600)})
    gc.collect()
    assert [each() for each in originals] == [None]
    copy = pickle.loads(pickle.dumps(session))
    assert_close(copy.run(["y"], feeds)[0], session.run(None, feeds)[0])
    assert copy.get_modelmeta().graph_name == "g"


def test_the_cuda_target(lookup, feeds, gpu):
    session = check(lookup, feeds, providers=["Other", ("CUDAExecutionProvider", {})])
    assert (session.target, session.get_providers()) == ("cuda", ["CUDAExecutionProvider"])
    with pytest.raises(fusec.FusecError, match="open another for cpu"):
        session.set_providers(["CPUExecutionProvider", "CUDAExecutionProvider"])


@pytest.mark.parametrize(
    "choose",
    [
        lambda n: {"providers": [("CUDAExecutionProvider", {"device_id": n})]},
        lambda n: {
            "providers": ["Other", "CUDAExecutionProvider"],
            "provider_options": [{}, {"device_id": str(n)}],
        },
    ],
)
def test_device_id_chooses_the_gpu(lookup, feeds, gpu, monkeypatch, choose):
    current, used = [0], []

    class Numbered:
        """Makes one device serve as GPUs 0 and 1."""

        def __init__(self, ordinal):
            if ordinal > 1:
                raise fusec.FusecError("no such GPU")
            self.ordinal = ordinal

        def __enter__(self):
            current.append(self.ordinal)
            gpu.__enter__()

        def __exit__(self, *exception):
            current.pop()
            gpu.__exit__()

        def __getattr__(self, name):
            used.append(self.ordinal)
            return getattr(gpu, name)

    monkeypatch.setattr(devices, "device", Numbered)
    monkeypatch.setattr(devices, "ordinal_of", lambda: current[-1])
    session = check(lookup, feeds, **choose(1))
    for each in session, pickle.loads(pickle.dumps(session)):
        assert each.get_provider_options() == {"CUDAExecutionProvider": {"device_id": "1"}}
        each.run(None, feeds)
    assert set(used) == {1}
    with pytest.raises(fusec.FusecError, match="open another for GPU 0"):
        session.set_providers(**choose(0))
    for ordinal, message in (2, "no such GPU"), (-1, "must be the number of a GPU"):
        with pytest.raises(fusec.FusecError, match=message):
            InferenceSession(lookup, **choose(ordinal))


def test_without_a_gpu_the_providers_lead_to_the_cpu(lookup, feeds, monkeypatch):
    def absent(*given):
        raise fusec.FusecError("no GPU")

    monkeypatch.setattr(devices, "device", absent)
    with warnings.catch_warnings(action="error"):
        session = check(lookup, feeds, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    for name in ("CUDAExecutionProvider", "CoreMLExecutionProvider"):
        with pytest.warns(UserWarning, match=f"{name}.* so the CPU is"):
            assert InferenceSession(lookup, providers=[name]).target == "cpu"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: {"ids": f["ids"]}, "the feeds lack 'extra'"),
        (lambda f: f | {"idz": 1}, r"there is no input 'idz' \(there are: 'ids', 'extra'\)"),
        (lambda f: f | {"ids": np.int32([[1]])}, "'ids' must be int64, got int32"),
        (
            lambda f: f | {"ids": np.array([1])},
            r"'ids' must have the shape \[batch, length\], got \[1\]",
        ),
        (lambda f: f | {"extra": f["extra"][:, :7]}, r"shape \[\?, 8\], got \[2, 7\]"),
        (lambda f: f | {"ids": np.array([[1, 2, 100]])}, "Gather node 'embed': an index is out of"),
        (lambda f: list(f.values()), "must be a dict"),
    ],
)
def test_bad_feeds_are_refused_even_after_good_ones(lookup, feeds, change, message):
    session = check(lookup, feeds)
    with pytest.raises(fusec.FusecError, match=message):
        session.run(None, change(feeds))


def test_an_unknown_output_is_refused(lookup, feeds):
    with pytest.raises(fusec.FusecError, match=r"\['w'\] is not a list of outputs.*'y', 'z'"):
        InferenceSession(lookup).run(["w"], feeds)


def test_an_initializer_that_is_an_input_may_be_overridden(normal):
    source = model("g (float[n] x, float[3] w) => (float[3] y) { y = Mul(x, w) }", w=normal(3))
    x = {"x": normal(3)}
    session = check(source, x, x | {"w": normal(3)}, x, x | {"w": normal(3)})
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert [port.name for port in session.get_overridable_initializers()] == ["w"]


def test_outputs_belong_to_the_caller(normal):
    text = (
        "g (float[3] x) => (float[3] a, float[3] b, float[3] w) { a = Identity(x) b = Identity(x) }"
    )
    source, feeds = model(text, w=normal(3)), {"x": normal(3)}
    session, expected = InferenceSession(source), peer(source).run(None, feeds)
    for _ in range(2):
        for got, wanted in zip(session.run(None, feeds), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)
            got[:] = 0


def test_threads_share_a_session(normal):
    source = model("g (float[12] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    session, x = InferenceSession(source), normal(12)
    shapes = [(3, 4), (2, 6), (12, 1)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda s: session.run(None, {"x": x, "shape": np.array(s)})[0], shapes)
    for result, shape in zip(results, shapes, strict=True):
        np.testing.assert_array_equal(result, x.reshape(shape), strict=True)


def test_the_report_names_nodes(lookup, feeds):
    report = InferenceSession(lookup).explain(feeds)
    nodes = [node for kernel in report.kernels for node in kernel.nodes]
    assert {"Gather node 'embed'", "Tanh node 'squash'"} <= set(nodes)
    assert "Tanh node 'squash'" in str(report)


def test_names_stay_text_through_printing_and_parsing(normal):
    helper, names = onnx.helper, ['a"b\n%0', "/x/y:0 é", "__import__('os')"]
    ports = [helper.make_tensor_value_info(n, 1, ["min", "1 + n.m", 70]) for n in names[:2]]
    node = helper.make_node("Mul", names[::2], [names[1]], name='"} )')
    weights = [onnx.numpy_helper.from_array(normal(70), names[2])]
    graph = helper.make_graph([node], "g", ports[:1], ports[1:], weights)
    module, x = import_model(helper.make_model(graph)), normal(2, 3, 70)
    bind(parsed := parse(str(module)), store_of(module))
    (y,) = InferenceSession(parsed).run([names[1]], {names[0]: x})
    np.testing.assert_array_equal(y, x * onnx.numpy_helper.to_array(weights[0]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "a = Det(x) b = own.Odd(a) y = Cast<to = 17>(b)",
            "ops: Det, own.Odd; .* types: float8e4m3fn",
        ),
        ("y = Add(x, nothing)", "Add node 'y': 'nothing' is used before"),
        ("a = Neg(b) b = Abs(a) y = Neg(b)", "form a cycle: Neg node 'a' -> Abs node 'b' -> Neg"),
        ("y = Neg(a) a = Abs(x) a = Neg(x)", "out of order, and 'a' is given twice"),
        ("y = Transpose<perm = [0, 0]>(x)", r"Transpose node 'y': \[0, 0\] is not a permutation"),
        ("y = Softmax<axes = 1>(x)", "Softmax node 'y': its inputs or attributes are malformed"),
        ("y = MatMul(x)", "MatMul node 'y': its inputs or attributes are malformed"),
        ("y = Cast<to = 6>(x)", r"the output 'y' is i32\[2, 2\], but is declared f32"),
    ],
)
def test_bad_models_are_refused_when_opened(body, message):
    with pytest.raises(fusec.FusecError, match=message):
        InferenceSession(model(f"g (float[2, 2] x) => (float[2, 2] y) {{ {body} }}"))


def test_a_size_whose_name_is_not_utf8(lookup, feeds):
    results = InferenceSession(lookup.replace(b"length", b"l\xffngth")).run(None, feeds)
    assert_close(tuple(results), tuple(peer(lookup).run(None, feeds)))


def test_a_truncated_file_is_refused_wherever_it_ends(lookup, tmp_path):
    whole = onnx.load_from_string(lookup)
    del whole.opset_import[1:]
    data, path = whole.SerializeToString(), tmp_path / "cut.onnx"
    for length in (*range(0, len(data), 37), *range(len(data) - 10, len(data))):
        path.write_bytes(data[:length])
        with pytest.raises(fusec.FusecError, match=r"cut\.onnx: is truncated, or is not an ONNX"):
            InferenceSession(path)
    with pytest.raises(fusec.FusecError, match=r"absent\.onnx: No such file"):
        InferenceSession(tmp_path / "absent.onnx")


@pytest.fixture
def external(lookup, tmp_path):
    (path := tmp_path / "model" / "m.onnx").parent.mkdir()
    onnx.save(onnx.load_from_string(lookup), path, save_as_external_data=True, location="data")
    return path


def test_external_data(external, feeds):
    check(external, feeds)
    with pytest.raises(fusec.FusecError, match="'table' has external data, so pass a path"):
        InferenceSession(external.read_bytes())
    (data := external.with_name("data")).write_bytes(data.read_bytes()[:-1])
    with pytest.raises(fusec.FusecError, match=r"data: has 3199 bytes, but 'table' needs"):
        InferenceSession(external)


def test_external_data_of_length_0(normal, tmp_path):
    text = "g (float[3] x) => (float[] y) { y = Concat<axis = 0>(x, none, w, gone) }"
    weights = {"none": normal(0), "w": normal(2), "gone": normal(0)}
    proto = onnx.load_from_string(source := model(text, **weights))
    (tmp_path / "data").write_bytes(bytes(4) + weights["w"].tobytes())
    for tensor, place in zip(
        proto.graph.initializer, [("data", 64), ("data", 4), ("absent", 0)], strict=True
    ):
        onnx.external_data_helper.set_external_data(tensor, *place, length=0)
        tensor.ClearField("raw_data")
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    feeds = {"x": normal(3)}
    assert_close(InferenceSession(path).run(None, feeds)[0], peer(source).run(None, feeds)[0])


def test_weights_are_not_read_again_from_a_file_that_only_looks_the_same(external):
    weight = reader.read_model(external).graph.weights["table"]
    assert weight.read().any()
    os.utime(data := external.with_name("data"), (1, 1))
    assert weight.read().any()
    status = data.stat()
    data.write_bytes(bytes(status.st_size))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(fusec.FusecError, match="data: has changed since"):
        weight.read()


def test_nodes_may_be_in_any_order(normal):
    text = """g (float[4] x, bool test) => (float[4] y) {
        y = If(test) <
            then_branch = yes () => (float[4] t) { t = Add(inner, late) inner = own.Twice(x) },
            else_branch = no () => (float[4] e) { e = Neg(late) }
        >
        late = Exp(early)
        early = Neg(x)
    }
    <domain: "own", opset_import: ["" : 20]>
    Twice (a) => (b) { b = Mul(a, two) two = Constant<value_float = 2.0>() }"""
    session, x = InferenceSession(model(text)), normal(4)
    for test, expected in ((True, 2 * x + np.exp(-x)), (False, -np.exp(-x))):
        assert_close(session.run(None, {"x": x, "test": np.array(test)})[0], expected)


@pytest.mark.parametrize("location", ["../outside", "{folder}/outside", "link", "up/outside"])
def test_external_data_must_be_in_the_folder(external, tmp_path, location):
    outside = external.with_name("data").rename(tmp_path / "outside")
    external.with_name("link").symlink_to(outside)
    external.with_name("up").symlink_to(tmp_path)
    proto = onnx.load(external, load_external_data=False)
    (entry,) = (e for e in proto.graph.initializer[0].external_data if e.key == "location")
    entry.value = location.format(folder=tmp_path)
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(fusec.FusecError, match="lies outside the model's folder"):
        InferenceSession(external)


def test_a_model_and_its_data_may_be_links_to_one_folder(external, feeds, tmp_path):
    for name in ("m.onnx", "data"):
        (tmp_path / "links").mkdir(exist_ok=True)
        (tmp_path / "links" / name).symlink_to(external.with_name(name))
    results = InferenceSession(tmp_path / "links" / "m.onnx").run(None, feeds)
    assert_close(tuple(results), tuple(peer(external).run(None, feeds)))


def test_a_session_outlives_its_file(lookup, feeds, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(lookup)
    session, empty = InferenceSession(path), feeds | {"ids": np.zeros((2, 0), np.int64)}
    path.unlink()
    for each in (feeds, empty):
        assert_close(tuple(session.run(None, each)), tuple(peer(lookup).run(None, each)))


def test_the_backend_runs_a_lone_node(normal):
    x = normal(2, 3)
    outputs = Backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [x])
    np.testing.assert_array_equal(outputs["y"], np.maximum(x, 0))
    assert Backend.supports_device("CPU")


def test_onnx_is_needed_only_to_read_a_model():
    printed = run_python("""
        import sys
        session = fusec.onnx.InferenceSession
        print("onnx" in sys.modules)
        sys.modules["onnx"] = None
        for attempt in (lambda: session(b""), lambda: fusec.onnx.Backend):
            try:
                attempt()
            except fusec.FusecError as error:
                print("run: pip install 'onnx>=" in str(error))
    """)
    assert printed.split() == ["False", "True", "True"]


def status_of(*words):
    with pytest.raises(SystemExit) as caught:
        main([*map(str, words)])
    return caught.value.code


def test_the_commands(lookup, feeds, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(lookup)
    assert status_of("run", "m.onnx", "--check", "--size", "batch=2", "-o", "out.npz") == 0
    assert "y: float32[2, 32, 8]" in capsys.readouterr().out
    assert len(np.unique(np.load("out.npz")["y"][..., 0])) > 30
    np.savez("in.npz", **feeds)
    assert status_of("run", "m.onnx", "in.npz", "-o", "out.npz") == 0
    assert_close(np.load("out.npz")["y"], peer(lookup).run(None, feeds)[0])
    assert status_of("explain", "m.onnx") == status_of("bench", "m.onnx") == 0
    printed = capsys.readouterr().out
    assert "Gather node 'embed'" in printed
    assert "whole call" in printed


def test_a_saved_model_refuses_the_sizes_that_its_variant_does_not_cover(tmp_path, normal):
    text = """g (float[m] x, float[n] t) => (float[] y) {
        length = Shape(t)
        start = Neg(length)
        y = Slice(x, start, end)
    }"""
    (path := tmp_path / "m.onnx").write_bytes(model(text, end=[2**63 - 1]))
    assert status_of("optimize", path, "-o", tmp_path / "saved") == 0
    session, x = InferenceSession(tmp_path / "saved"), normal(5)
    assert_close(session.run(None, {"x": x, "t": normal(2)})[0], x[-2:])
    with pytest.raises(fusec.FusecError, match="only for sizes at which n - 1 is at least 0"):
        session.run(None, empty := {"x": x, "t": normal(0)})
    check(path, empty)


def test_a_saved_model_says_which_guess_it_cannot_follow(tmp_path):
    text = "g (float[n] x) => (int64[] y) { found = NonZero(x) y = Squeeze(found) }"
    (path := tmp_path / "m.onnx").write_bytes(model(text))
    assert status_of("optimize", path, "-o", tmp_path / "saved") == 0
    with pytest.raises(fusec.FusecError, match=r"Squeeze node 'y': .* is 1, .* original ONNX"):
        InferenceSession(tmp_path / "saved").run(None, feeds := {"x": np.float32([0, 1, 0])})
    check(path, feeds)


def test_an_input_of_unknown_rank_needs_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(model("g (float[] x) => (float[] y) { y = Neg(x) }"))
    np.save("x.npy", np.float32([1, 2]))
    assert (status_of("run", "m.onnx"), status_of("run", "m.onnx", "x.npy")) == (1, 0)
    printed = capsys.readouterr()
    assert "m.onnx: the rank of the input 'x'" in printed.err and "[-1.0, -2.0]" in printed.out


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (False, 0), (True, 60)])
def test_progress_is_shown_only_for_long_jobs_on_a_terminal(is_terminal, quiet, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    with progress.progress("compiling m.onnx"):
        time.sleep(0.2)
    if is_terminal and not quiet:
        assert "fusec: compiling m.onnx (0 s)" in stream.getvalue()
        assert stream.getvalue().endswith("\r\x1b[K")
    else:
        assert stream.getvalue() == ""


def test_an_output_may_have_only_a_name():
    proto = onnx.load_from_string(
        model("g (int64[3] x) => (int64[3] y) { inner = Neg(x) y = Abs(inner) }")
    )
    proto.graph.output.append(onnx.ValueInfoProto(name="inner"))
    session = InferenceSession(proto)
    (inner,) = session.run(["inner"], {"x": np.arange(3)})
    np.testing.assert_array_equal(inner, -np.arange(3), strict=True)
    assert [port.type for port in session.get_outputs()] == ["tensor(int64)", None]
