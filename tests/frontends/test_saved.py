"""`fusec optimize`, and the folders that it writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, assert_same, run_python
from weighted import model

import fusec
from fusec.api import saved, writing
from fusec.api.safetensors import bind_file
from fusec.cli.main import main
from fusec.dialects import dtypes
from fusec.dialects.function import entry_function
from fusec.dialects.graph.parameters import parameters_in, store_of

VERSION_1, VERSION_2 = (Path(__file__).parent / f"saved_version_{n}" for n in (1, 2))
"""Each was written by the first release with its format. Never write one again."""

SCALED = """
func.func @main(%x_1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %w = graph.parameter {key = "w"} : tensor<3x3xf32>
  %s = graph.parameter {key = "s"} : tensor<3xf32>
  %product = graph.matmul %x_1, %w
  %y = graph.mul %product, %s
  func.return %y : tensor<2x3xf32>
}"""


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return stop.value.code


def returning(**weights):
    return entry_function(model(lambda **given: tuple(given.values()), **weights))


def weights_file(folder):
    (path,) = folder.glob("*.safetensors")
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    saved.save(returning(w=np.arange(100.0)), tmp_path / "model")
    return tmp_path / "model"


def test_version_1_still_opens():
    x = np.random.default_rng(0).standard_normal((3, 2, 2, 2), np.float32)
    session = fusec.onnx.InferenceSession(VERSION_1)
    channels = np.einsum("nchw,oc->nohw", x, [[1, 2], [-3, 4]]) + np.reshape([0.5, -1], (2, 1, 1))
    expected = np.maximum(channels, 0).reshape(3, 8) @ np.arange(16.0).reshape(8, 2)
    assert_close(session.run(["logits:0"], {"image/1": x})[0], expected)


def test_version_2_still_opens():
    """It steps through x, and then doubles the last state until its sum reaches 100."""
    x, state, rows = np.arange(6, dtype=np.float32).reshape(3, 2), np.zeros(2), []
    for row in x:
        rows.append(state := state @ [[1, 2], [-1, 3]] + row)
    while state.sum() < 100:
        state = 2 * state
    rows[0] = state
    assert_close(fusec.compile(VERSION_2)(x, 2), np.array(rows[:2], np.float32))
    assert fusec.compile(VERSION_2)(x, 0).shape == (0, 2)


def test_a_quantized_onnx_model_is_saved_narrow(tmp_path, normal):
    q, zero = np.arange(-6, 6, dtype=np.int8).reshape(3, 4), np.int8([1, -2, 3, 0])
    weights = {"q": q, "scale": normal(4), "zero": zero, "unused": normal(9)}
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["w"], axis=1),
        helper.make_node("MatMul", ["in/put:0", "w"], ['"ø"'], name="/dense"),
    ]
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])]
        for name, width in (("in/put:0", 3), ('"ø"', 4))
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "dense", *ports, initializers)
    (source := tmp_path / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    folder = tmp_path / "new" / "saved"
    assert command("optimize", source, "-o", folder) == 0
    source.unlink()

    stored = safetensors.torch.load_file(weights_file(folder))
    assert stored.keys() == {"q", "scale", "zero"}
    assert_same(stored["q"].numpy(), q)
    printed = run_python(f"""
        import sys
        sys.modules["onnx"] = None
        session = fusec.onnx.InferenceSession({str(folder)!r})
        feeds = {{"in/put:0": np.eye(3, dtype=np.float32)}}
        print(session.run(['"ø"'], feeds)[0].tolist())
        print(session.explain(feeds))
    """)
    assert json.loads(printed.splitlines()[0]) == ((q - zero) * weights["scale"]).tolist()
    assert "MatMul node '/dense'" in printed


def test_commands_take_ir_with_safetensors_and_a_saved_folder(tmp_path, normal, capsys):
    x, w, s = normal(2, 3), normal(3, 3), abs(normal(3))
    (source := tmp_path / "graph.mlir").write_text(SCALED)
    given, folder = tmp_path / "given.safetensors", tmp_path / "saved"
    safetensors.torch.save_file({"w": torch.tensor(w), "s": torch.tensor(s)}, given, {"a": "b"})
    np.savez(tmp_path / "x.npz", x_1=x)

    assert command("optimize", source, "-o", folder) == 1
    assert "no value was given for the parameter 'w'" in capsys.readouterr().err
    assert not folder.exists()
    assert command("run", source, "--parameters", given, "--check") == 0
    assert command("optimize", source, "--parameters", given, "-o", folder) == 0
    assert "1 FoldIntoMatMulOutput" in capsys.readouterr().out
    assert command("optimize", folder, "-o", folder) == 0
    assert command("run", folder, tmp_path / "x.npz", "--check", "-o", tmp_path / "y.npy") == 0
    assert_close(np.load(tmp_path / "y.npy"), x.astype(float) @ w * s)
    assert command("explain", folder / "model.mlir") == 0
    assert "graph.mlir:5,6" in capsys.readouterr().out


def test_every_type_and_shape_and_any_name(tmp_path):
    weights = {dtype.name: np.arange(6).astype(dtype.numpy).reshape(2, 3).T for dtype in dtypes.ALL}
    weights |= {"rank 0": np.float16(-0.0), "empty": np.zeros((2, 0), np.int8)}
    names = ["__metadata__", "../../x", '"\\\n\0// -----', "", "ü😀", "\ud800", "a#b"]
    weights |= {name: np.full(3, number) for number, name in enumerate(names)}
    saved.save(returning(**weights), tmp_path)
    loaded = store_of(saved.load(tmp_path)).values()
    for got, wanted in zip(loaded, weights.values(), strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        )
    theirs = safetensors.torch.load_file(weights_file(tmp_path))
    assert theirs["bf16"].tolist() == [[0, 3], [1, 4], [2, 5]] and theirs["i1"].dtype == torch.bool
    assert len(list(tmp_path.iterdir())) == 2


def test_saving_again_replaces_the_model_and_nothing_else(folder):
    (folder / "tokenizer.json").write_text("{}")
    saved.save(returning(w=np.ones(3)), folder)
    assert_same(fusec.compile(folder)(), np.ones(3))
    assert {path.suffix for path in folder.iterdir()} == {".json", ".mlir", ".safetensors"}
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("name", ["notes.txt", "model.mlir", "model.safetensors"])
def test_what_is_not_a_saved_model_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for destination, complaint in (
        (tmp_path, "nor a saved model"),
        (tmp_path / name, "not a folder"),
    ):
        with pytest.raises(fusec.FusecError, match=complaint):
            saved.save(returning(w=np.ones(3)), destination)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("renames", [0, 1])
@pytest.mark.parametrize("name", ["model", "new"])
def test_an_interrupted_write_changes_nothing(folder, monkeypatch, renames, name):
    before, allowed, replace = contents(folder.parent), iter(range(renames)), os.replace

    def interrupted(*paths):
        # A process that is killed here has no chance to tidy up.
        assert_same(
            store_of(saved.load(shutil.copytree(folder, killed, dirs_exist_ok=True)))["w"], old
        )
        shutil.rmtree(killed)
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    killed, old = folder.with_name("killed"), np.arange(100.0)
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        saved.save(returning(w=np.ones(3)), folder.with_name(name))
    assert contents(folder.parent) == before


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def test_a_newer_version_is_neither_read_nor_overwritten(folder):
    (folder / "model.mlir").write_text('// fusec saved model {"version": 3}\nnew syntax')
    with pytest.raises(fusec.FusecError, match=r"model\.mlir: .* version 3.* upgrade fusec"):
        fusec.compile(folder)
    with pytest.raises(fusec.FusecError, match="version 3"):
        saved.save(returning(w=np.ones(3)), folder)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda ir, weights: ir.unlink(), "has no model.mlir"),
        (lambda ir, weights: os.truncate(ir, 0), "not a saved model"),
        (lambda ir, weights: os.truncate(ir, 30), "first line is damaged"),
        (lambda ir, weights: os.truncate(ir, 200), r"model.mlir:\d+"),
        (lambda ir, weights: edit(ir, b'"weights-', b'"../weights-'), "not the name of"),
        (lambda ir, weights: edit(ir, b'"w"', b'"v"'), "lacks the parameter 'v'"),
        (lambda ir, weights: weights.unlink(), "safetensors: No such file"),
        (lambda ir, weights: os.truncate(weights, 3), "truncated"),
        (lambda ir, weights: os.truncate(weights, 20), "truncated"),
        (lambda ir, weights: os.truncate(weights, 500), "truncated"),
        (lambda ir, weights: os.truncate(weights, 5000), "not fully covered"),
        (lambda ir, weights: edit(weights, b'{"w"', b'["w"'), "invalid JSON"),
        (
            lambda ir, weights: edit(weights, b'F64","shape":[100', b'F4","shape":[1600'),
            "has the type F4",
        ),
        (lambda ir, weights: edit(weights, b"F64", b"I64"), r"is i64\[100\], not f64"),
        (lambda ir, weights: edit(weights, b"[100]", b"[999]"), "invalid shape"),
        (lambda ir, weights: edit(weights, b"[100]", b"[-10]"), "invalid value"),
        (lambda ir, weights: edit(weights, b"[0,800]", b"[8,808]"), "invalid offset"),
    ],
)
def test_damage_is_reported(folder, damage, complaint):
    damage(folder / "model.mlir", weights_file(folder))
    with pytest.raises(fusec.FusecError, match=complaint):
        fusec.compile(folder)


def test_any_byte_but_zero_is_true(tmp_path):
    safetensors.torch.save_file({"b": torch.tensor([True, False])}, path := tmp_path / "b")
    edit(path, b"\1\0", b"\7\0")
    bind_file(function := returning(b=np.zeros(2, bool)), path)
    assert store_of(function)["b"].tobytes() == b"\1\0"


def test_only_the_tensors_in_use_need_a_known_type(tmp_path):
    w = torch.tensor([1.5, -3], dtype=torch.bfloat16)
    safetensors.torch.save_file({"w": w, "q": w.to(torch.float8_e4m3fn)}, path := tmp_path / "w")
    bind_file(function := returning(w=np.zeros(2, dtypes.BF16.numpy)), path)
    assert store_of(function)["w"].tolist() == [1.5, -3]
    with pytest.raises(fusec.FusecError, match="w: 'q' has the type F8_E4M3"):
        bind_file(returning(q=np.zeros(2, np.uint8)), path)


@pytest.mark.parametrize("damage", ["overwritten", "cut"])
def test_weights_outlive_a_change_to_their_file(folder, damage):
    compiled, (op,) = fusec.compile(folder), parameters_in(saved.load(folder))
    assert_same(op.array.copy(), np.arange(100.0))
    status = (path := weights_file(folder)).stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(path.read_bytes()[:-800] + bytes(800 * (damage == "overwritten")))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(compiled(), np.arange(100.0))
    with pytest.raises(fusec.FusecError, match="has changed since"):
        op.origin.reread()


def test_saved_files_have_the_usual_permissions(folder):
    (usual := folder.with_name("usual")).touch()
    assert {path.stat().st_mode for path in folder.iterdir()} == {usual.stat().st_mode}


@pytest.mark.parametrize("name", ["model", "new"])
def test_the_next_writer_removes_what_a_killed_one_left(folder, name):
    script = """if True:
        import os, sys
        from fusec.cli.main import main
        os.replace = lambda *paths: os.kill(os.getpid(), 9)
        main(["optimize", sys.argv[1], "-o", sys.argv[2]])"""
    destination = folder.with_name(name)
    assert subprocess.run([sys.executable, "-c", script, folder, destination]).returncode == -9
    assert list(folder.parent.rglob(".*"))
    saved.save(returning(w=np.ones(3)), destination)
    assert not list(folder.parent.rglob(".*"))


def test_a_live_writer_and_other_hidden_files_are_left_alone(tmp_path):
    for name in (".0123456789abcdef.partial", ".fusec-notes", "kept"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine").write_text("mine")
    (tmp_path / ".fusec-0123456789abcdef.partial").symlink_to("kept")
    with writing.scratch_in(tmp_path) as scratch:
        (scratch / "weights").write_text("half")
        before = contents(tmp_path)
        saved.save(returning(w=np.ones(3)), tmp_path / "new")
        assert before.items() < contents(tmp_path).items()


def test_two_writers_may_make_the_same_folder(tmp_path, monkeypatch):
    def overtaken(path, destination):
        monkeypatch.undo()
        saved.save(returning(w=np.zeros(3)), destination)
        path.rename(destination)

    monkeypatch.setattr(Path, "rename", overtaken)
    saved.save(returning(w=np.ones(3)), tmp_path / "new")
    assert_same(store_of(saved.load(tmp_path / "new"))["w"], np.ones(3))
    assert len(contents(tmp_path)) == 3
