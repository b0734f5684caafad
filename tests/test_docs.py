"""The manual's examples run, its links lead somewhere, and its generated files are current."""

import re
import runpy
import shlex
import tomllib

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import EXAMPLES, ROOT

from fusec.cli import main, opt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = {"fusec": main.main, "fusec-opt": opt.main}
USERS_GRAPH = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = graph.parameter {key = "w"} : tensor<4xf32>
  %y = graph.mul %x, %w
  func.return %y : tensor<4xf32>
}"""
USERS_MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
model (float[batch_size, sequence_length] x) => (float[batch_size, sequence_length] y) {
    y = Relu(x)
}"""


def blocks(language, but=None):
    found = {
        page: re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S) for page in PAGES
    }
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(found[page])
        if page.name != but
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("text", blocks("mlir"))
def test_ir(text, tmp_path):
    (tmp_path / "example.mlir").write_text(text)
    succeed("fusec", "run", str(tmp_path / "example.mlir"), "--check")


def succeed(command, *arguments):
    with pytest.raises(SystemExit) as ending:
        COMMANDS[command](arguments)
    assert not ending.value.code, [command, *arguments]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """Moves to a folder with the examples, and the files that the manual takes a reader to have."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (tmp_path / "graph.mlir").write_text(USERS_GRAPH)
    onnx.save(onnx.parser.parse_model(USERS_MODEL), "model.onnx")
    safetensors.numpy.save_file({"w": np.ones(4, np.float32)}, "weights.safetensors")
    np.save("x.npy", np.ones(4, np.float32))
    np.savez("inputs.npz", x=np.ones((2, 4), np.float32))


# tests/fusion/test_extend.py follows that page's walk-through.
@pytest.mark.parametrize("script", blocks("sh", but="extending.md"))
def test_shell(script, users_folder, request):
    """fusec's commands are run. Installs, benchmarks and test runs must name what exists."""
    if "--target cuda" in script:
        request.getfixturevalue("gpu")
    for line in re.split(r"\n|&&", script):
        words = shlex.split(line.partition(" | ")[0], comments=True)
        if words and words[0] in COMMANDS:
            succeed(*words)
        for path in (word for word in words if re.match(r"(benchmarks|tests|tools)/", word)):
            assert (ROOT / path).exists()


def test_extras_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    text = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"pip install '\.\[(\w+)\]'", text)) <= extras.keys()
    assert "pip install 'fusec[" not in text, "fusec is on no package index"


def test_the_op_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "op_reference.py"))
    assert tool["PAGE"].read_text() == tool["reference"](), "run tools/op_reference.py"


def test_the_chart_is_current():
    tool = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    assert tool["CHART"].read_text() == tool["chart"](), "run benchmarks/chart.py"


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"
