"""The manual's examples run, and its op reference is complete."""

import re

import pytest
from support import ROOT

import fusec
from fusec.dialects.graph import GRAPH
from fusec.dialects.nn import NN

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(language, code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(
        re.findall(r"```(python|mlir)\n(.*?)```", page.read_text(), re.S)
    )
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, monkeypatch):
    monkeypatch.chdir(ROOT)
    if language == "mlir":
        assert callable(fusec.compile(code))
    else:
        exec(code, {"__name__": "__main__"})


def test_every_op_is_in_the_reference():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "ir.md").read_text()))
    assert {op.name.split(".")[1] for dialect in (GRAPH, NN) for op in dialect.operations} <= listed


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"
