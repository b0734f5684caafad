"""IR as editors save it, and names that must stay text wherever they go."""

import io
import re
import sys
import zipfile

import numpy as np
import pytest
from mutated_inputs import command
from onnx import helper

import fusec
from fusec.cli import main, opt

CLEAN = """// A comment.
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
 %y = graph.neg %x // Another.
 func.return %y : tensor<3xf32>
}
"""
SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "any comment": lambda text: text.replace("// A", '// ü ≤ 😀 \u2028 \x85 \f "( A'),
    "tabs": lambda text: text.replace(" ", "\t"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("route", ["path", "stdin", "string"])
def test_ir_reads_the_same_however_it_is_saved(form, route, tmp_path, monkeypatch):
    def read(text):
        (path := tmp_path / "f.mlir").write_bytes(text.encode())
        if route == "stdin":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
            opt.FusecOpt(args=["--print-debuginfo", "-o", str(path)]).run()
            text = path.read_text()
        return fusec.compile(path if route == "path" else text)

    x = np.float32([1, 2, 3])
    compiled = read(SAVED_AS[form](CLEAN))
    assert compiled.reference(x).tolist() == [-1, -2, -3]
    assert compiled.explain(x).kernels[0].lines[0].endswith(":3")
    with pytest.raises(fusec.FusecError, match=":3:17: %z is used before"):
        read(SAVED_AS[form](CLEAN.replace("neg %x", "neg %z")))


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1)])
def test_another_encoding_is_refused_at_its_line(encoding, line, tmp_path):
    (path := tmp_path / "f.mlir").write_bytes(CLEAN.replace("Another", "é").encode(encoding))
    with pytest.raises(fusec.FusecError, match=f"f.mlir:{line}: this is not UTF-8"):
        fusec.compile(path)


def test_a_file_without_ir():
    with pytest.raises(fusec.FusecError, match=r":2:1: expected a func\.func"):
        fusec.compile("// To do.\n")


def test_a_saved_model_opens_after_an_editor_has_saved_it(tmp_path):
    (source := tmp_path / "f.mlir").write_text(SCALED)
    command(main, "optimize", source, "--parameters=random", "-o", folder := tmp_path / "saved")
    before, graph = fusec.compile(folder).reference(), folder / "model.mlir"
    graph.write_text(graph.read_text(), "utf-8-sig", newline="\r\n")
    for path in (folder, graph):
        np.testing.assert_array_equal(fusec.compile(path).reference(), before)


SCALED = """func.func @main() -> tensor<3xf32> {
  %w = graph.parameter {key = "w"} : tensor<3xf32>
  func.return %w : tensor<3xf32>
}"""
NAMES = [
    'MARK"]; evil -> n0; //',
    "MARK\nimport os\r\nerror: forged",
    "MARK\\",
    "MARK\\N\\22{0}%s${x}",
    "../../MARK",
    "MARK\x1b[2J\0\u202e",
    "MARK é😀 <b>&amp;",
    "__import__('os').MARK",
    "MARK\n// -----\n",
    "file",
    "allow_pickle",
    "MARK:not:UTF8",
]


@pytest.fixture
def hostile(tmp_path):
    """Each name is an output's and a node's, and part of an input's, a size's and a weight's."""
    nodes = [helper.make_node("Mul", [f"i{n}", f"w{n}"], [n], name=n) for n in NAMES]
    inputs = [helper.make_tensor_value_info(f"i{n}", 1, [n.replace("MARK", "n"), 2]) for n in NAMES]
    outputs = [helper.make_tensor_value_info(n, 1, None) for n in NAMES]
    weights = [helper.make_tensor(f"w{n}", 1, [2], [at, -1]) for at, n in enumerate(NAMES)]
    data = helper.make_model(helper.make_graph(nodes, "g", inputs, outputs, weights))
    (path := tmp_path / "m.onnx").write_bytes(
        data.SerializeToString().replace(b":not:", b"\xffnot\xfe")
    )
    return path


def is_plain(printed):
    lines = printed.split("\n")
    return all(map(str.isprintable, lines)) and not any(re.match("import|error", x) for x in lines)


def test_names_in_reports_pictures_and_results(hostile, tmp_path):
    assert is_plain(report := command(main, "explain", hostile)) and "MARK é😀" in report
    assert is_plain(dot := command(main, "explain", hostile, "--dot"))
    assert "MARK" in dot and "MARK" not in re.sub(r'"(?:[^"\\]|\\["\\n])*"', "", dot)

    arrays = {f"arr_{n}": np.ones((1, 2), np.float32) for n in range(len(NAMES))}
    np.savez(given := tmp_path / "in.npz", **arrays)
    results = tmp_path / "out.npz"
    assert is_plain(command(main, "run", hostile, given, "-o", results))
    with np.load(results) as saved, zipfile.ZipFile(results) as archive:
        assert [x.tolist() for x in saved.values()] == [[[n, -1]] for n in range(len(NAMES))]
        assert saved["file"][0, 0] == NAMES.index("file") and is_plain("".join(archive.namelist()))


def test_names_in_saved_models_printed_ir_and_generated_code(hostile, tmp_path):
    folder = tmp_path / "saved"
    assert is_plain(command(main, "optimize", hostile, "-o", folder))
    made = {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()}
    assert len(made) == 3 and not any("MARK" in str(path) for path in made)
    outputs = fusec.onnx.InferenceSession(folder).get_outputs()
    assert [port.name for port in outputs] == [*NAMES[:-1], "MARK\\xffnot\\xfeUTF8"]

    graph = folder / "model.mlir"
    printed = command(opt, graph, "-p", "fuse", "--print-debuginfo")
    assert printed.isascii() and is_plain(printed)
    for target, form in (("cpu", "llvm-ir"), ("cuda", "numba-cuda")):
        assert "MARK" not in command(opt, graph, "-p", f"fuse,lower-to-{target}", "-t", form)


def test_names_in_errors():
    proto = helper.make_graph([helper.make_node(NAMES[1] + NAMES[5], [], ["y"])], "g", [], [])
    with pytest.raises(fusec.FusecError, match="unsupported ops: MARK") as caught:
        fusec.onnx.InferenceSession(helper.make_model(proto))
    assert str(caught.value).isprintable()


def test_names_in_traced_functions():
    class Holder:
        pass

    def total(holder, table, **named):
        return {n: getattr(holder, n) + table[n] + named[n] for n in NAMES}

    holder, arrays = Holder(), {name: np.full(2, at) for at, name in enumerate(NAMES)}
    vars(holder).update(arrays)
    jitted = fusec.jit(total)
    for _ in range(2):
        results = jitted(holder, arrays, **arrays)
        assert {n: x[0] for n, x in results.items()} == {n: 3 * at for at, n in enumerate(NAMES)}
    assert is_plain(jitted.explain(holder, arrays, **arrays).dot())
