import numpy as np
import pytest
from support import EXAMPLES, assert_same, run_python

from fusec.cli import main, opt
from fusec.dialects.graph.elementwise import Mul
from fusec.runtime.compare import mismatch

SUBTRACT = """func.func @main(%x_1: tensor<3xf32>, %x_2: tensor<3xf32>) -> tensor<3xf32> {
  %y = graph.sub %x_1, %x_2
  func.return %y : tensor<3xf32>
}"""


def status_of(command, *words):
    with pytest.raises(SystemExit) as caught:
        command.main([str(word) for word in words])
    return caught.value.code


def test_run_reads_arrays_by_position_or_name_and_saves_results(tmp_path, monkeypatch, normal):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(SUBTRACT)
    a, b = normal(3), normal(3)
    (
        np.save("a.npy", a),
        np.save("b.npy", b),
        np.savez("named.npz", x_2=b, x_1=a),
        np.savez("both.npz", a, b),
    )
    for inputs in (["a.npy", "b.npy"], ["named.npz"], ["both.npz"]):
        assert status_of(main, "run", "f.mlir", "--check", *inputs, "-o", "out.npz") == 0
        assert_same(np.load("out.npz")["result0"], a - b)


def test_run_names_an_array_of_the_wrong_shape(tmp_path, monkeypatch, normal, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(SUBTRACT)
    np.savez("in.npz", normal(3), normal(4))
    assert status_of(main, "run", "f.mlir", "in.npz") == 1
    assert (
        capsys.readouterr().err
        == "error: f.mlir:1:1: argument 2 (x_2) must be f32[3], got float32[4]\n"
    )


def test_arrays_of_either_byte_order_pass_the_check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(SUBTRACT)
    np.savez("in.npz", np.array([5, 6, 7], ">f4"), np.array([1, 1, 2], "<f4"))
    assert status_of(main, "run", "f.mlir", "in.npz", "--check") == 0
    assert "[4.0, 5.0, 5.0]" in capsys.readouterr().out
    assert mismatch(np.ones(3, ">f4"), np.ones(3, "<f4")) is None


@pytest.mark.parametrize("text", ["1,2,3\n", ""])
def test_a_file_of_another_format_is_called_that(tmp_path, monkeypatch, capsys, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(SUBTRACT)
    (tmp_path / "x.csv").write_text(text)
    assert status_of(main, "run", "f.mlir", "x.csv") == 1
    assert "x.csv: cannot be read as a .npy or .npz file: it is in" in capsys.readouterr().err


def test_an_argument_cannot_be_given_twice(tmp_path, monkeypatch, normal, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(SUBTRACT)
    np.savez("a.npz", x_1=normal(3), x_2=normal(3))
    np.savez("b.npz", x_2=normal(3))
    assert status_of(main, "run", "f.mlir", "a.npz", "b.npz") == 1
    assert "b.npz: 'x_2' is given twice" in capsys.readouterr().err


def test_check_fails_when_the_reference_disagrees(monkeypatch, capsys):
    monkeypatch.setattr(Mul, "function", np.add)
    assert status_of(main, "run", EXAMPLES / "fill_mul_scale.mlir", "--check") == 1
    assert "check failed: result0 differs" in capsys.readouterr().err


def test_the_comparison_is_tight():
    x = np.float32([1, 2, np.nan, np.inf])
    assert mismatch(x * np.float32(1 + 1e-6), x) is None
    assert mismatch(x * np.float32(1 + 3e-5), x)
    assert mismatch(np.nan_to_num(x, posinf=np.inf), x)
    assert mismatch(np.int32([1]), np.int32([2]))


def test_a_failed_run_leaves_the_output_file_alone(tmp_path):
    (source := tmp_path / "f.mlir").write_text("func.func @broken(")
    (output := tmp_path / "out.mlir").write_text("earlier")
    assert status_of(opt, source, "-o", output) == 1
    assert output.read_text() == "earlier"


def test_rewriting_ir_does_not_import_numba():
    script = f"""
        import sys
        from fusec.cli.opt import FusecOpt
        FusecOpt(args=[{str(EXAMPLES / "fill_mul_scale.mlir")!r}, "-p", "fuse,lower-to-cpu"]).run()
        print("numba" in sys.modules)
    """
    assert run_python(script).endswith("False\n")
