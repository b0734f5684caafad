"""No command destroys an input, or leaves half a file."""

import errno
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx_models import model

from fusec.cli import main, opt

SHIFT = """func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %w = graph.parameter {key = "w"} : tensor<3xf32>
  %y = graph.add %x, %w
  func.return %y : tensor<3xf32>
}"""


def status_of(line):
    command, *words = shlex.split(line)
    with pytest.raises(SystemExit) as caught:
        opt.main(words) if command == "opt" else main.main([command, *words])
    return caught.value.code


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("g.mlir").write_text(SHIFT)
    Path("ops.py").touch()
    Path("soft").symlink_to("g.mlir")
    Path("hard").hardlink_to("g.mlir")
    np.save("x.npy", ones := np.ones(3, np.float32))
    safetensors.numpy.save_file({"w": ones}, "w.safetensors")
    proto = onnx.load_from_string(model("g (float[3] x) => (float[3] y) { y = Add(x, w) }", w=ones))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert status_of("optimize g.mlir --parameters random -o saved") == 0


@pytest.mark.parametrize(
    "line",
    [
        "run g.mlir --parameters random -o g.mlir",
        "run g.mlir --parameters random -o saved/../soft",
        "run soft --parameters random -o hard",
        "run saved x.npy -o x.npy",
        "run saved --load ops.py -o ops.py",
        "run g.mlir --parameters w.safetensors -o w.safetensors",
        "run saved -o saved/model.mlir",
        "run saved/model.mlir -o {weights}",
        "run m.onnx -o m.onnx",
        "run m.onnx -o data",
        "optimize g.mlir --parameters {weights} -o saved",
        "optimize saved --parameters w.safetensors -o saved",
        "opt g.mlir -p fuse -o soft",
        "opt g.mlir -p lower-to-cpu --verify-diagnostics -o g.mlir",
        "opt g.mlir --parameters w.safetensors -o w.safetensors",
    ],
)
def test_an_input_is_never_replaced(line, capsys):
    before, (weights,) = contents(), Path("saved").glob("*.safetensors")
    assert status_of(line.format(weights=weights)) == 1
    assert "-o would destroy the input" in capsys.readouterr().err
    assert contents() == before


def test_nor_is_the_file_on_stdin():
    command = [sys.executable, "-c", "from fusec.cli.opt import main; main()", "-o", "g.mlir"]
    with open("g.mlir") as file:
        done = subprocess.run(command, stdin=file, capture_output=True, text=True)
    assert "destroy the input on stdin" in done.stderr and Path("g.mlir").read_text() == SHIFT


@pytest.mark.parametrize("name", ["x.npy", "new.npz"])
def test_a_failed_write_changes_nothing(name, monkeypatch, capsys):
    def fill_disk(file, array):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left")

    before = contents()
    monkeypatch.setattr(np, "save", fill_disk)
    assert status_of(f"run saved -o {name}") == 1
    assert f"{name}: cannot be written: No space left" in capsys.readouterr().err
    assert contents() == before


def test_an_output_keeps_its_link_and_its_permissions():
    Path("private").touch(0o600)
    Path("out").symlink_to("private")
    assert status_of("opt g.mlir -o out") == 0
    assert Path("out").is_symlink() and Path("private").stat().st_mode & 0o777 == 0o600
    assert "graph.add" in Path("private").read_text()


def test_an_output_may_be_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert status_of("opt g.mlir -o pipe") == 0
        assert "graph.add" in reader.read()


def test_parameters_are_not_ignored_for_an_onnx_model(capsys):
    assert status_of("run m.onnx --parameters w.safetensors") == 1
    assert "has its own weights" in capsys.readouterr().err
