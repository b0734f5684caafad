"""`fusec-opt --verify-diagnostics` passes only if the comments and the diagnostics agree."""

import pytest

from fusec.cli import opt

BAD = "func.func @f(%a: tensor<3xf32>) { %b = graph.neg %late func.return }"
GOOD = "func.func @f(%a: tensor<3xf32>) { func.return }"
REFUSED = """!t = tensor<2x3xf32>
func.func @f(%x: !t, %c: tensor<3xf32>) -> (!t, !t) {
  %y:5 = nn.batch_norm %x, %c, %c, %c, %c
  %out = nn.relu %y#0 COMMENT
  func.return %out, %y#0 : !t, !t
}"""
SPLIT = "// -----"


@pytest.fixture
def errors_of(tmp_path, monkeypatch, capsys):
    """Runs the command on some lines, and gives what it printed to stderr if it failed."""
    monkeypatch.chdir(tmp_path)

    def run(*lines, options=()):
        (tmp_path / "a.mlir").write_text("\n".join(lines))
        with pytest.raises(SystemExit) as ending:
            opt.main(["a.mlir", "--verify-diagnostics", "--split-input-file", *options])
        errors = [x for x in capsys.readouterr().err.splitlines() if x.startswith("error: ")]
        assert ending.value.code == bool(errors)
        return errors

    return run


@pytest.mark.parametrize(
    "lines",
    [
        [GOOD],
        [BAD + " // expected-error {{%late is used}}"],
        ["// expected-error@+1 {{before}}", BAD],
        [BAD, "", "// expected-error @-2 {{before}}"],
        ["// expected-error@below {{before}}", BAD],
        [BAD, "// expected-error @above {{before}}"],
        [BAD + " // expected-error-re {{%{{[a-z]+}} is {{used|read}} before}}"],
        [GOOD, SPLIT, "// expected-error @+1 {{late}}", BAD, SPLIT, GOOD],
    ],
)
def test_an_expected_error_passes(lines, errors_of):
    assert errors_of(*lines) == []


@pytest.mark.parametrize(
    "comment",
    [
        "expected-error {{another message}}",
        "expected-error @+1 {{before}}",
        "expected-error @unknown {{before}}",
        "expected-warning {{before}}",
        "expected-error {{%{{.*}} is used}}",
        "expected-error-re {{%l.te is used}}",
    ],
)
def test_a_comment_must_have_the_text_line_and_kind(comment, errors_of):
    unexpected, missing = errors_of(f"{BAD} // {comment}", "")
    assert unexpected.startswith("error: a.mlir:1:50: unexpected error: %late is used before")
    assert missing.startswith("error: a.mlir:1:73: expected ")
    assert missing.endswith("was not produced")


def test_every_piece_is_checked_and_reported(errors_of):
    errors = errors_of(BAD, SPLIT, GOOD + " // expected-error {{late}}", SPLIT, BAD)
    assert [error.split(":")[2] for error in errors] == ["1", "3", "5"]


def test_below_skips_other_comments(errors_of):
    lines = "// expected-error @below {{late}}", "// expected-error @below {{other}}", BAD
    assert errors_of(*lines) == ['error: a.mlir:2:4: expected error "other" was not produced']


@pytest.mark.parametrize(
    ("passes", "text"),
    [
        ("place{native=exp unfused=exp}", "placed both"),
        ("fuse{policy=x}", "unknown fusion policy"),
        ("fuse{polcy=all}", "polcy"),
        ("lower-to-cpu{vector_bits=3}", "vector-bits"),
    ],
)
def test_an_error_without_a_line(passes, text, errors_of):
    comment = "// expected-error @unknown {{" + text + "}}"
    assert errors_of(comment, GOOD, options=["-p", passes]) == []
    assert len(errors_of(GOOD, options=["-p", passes])) == 1


@pytest.mark.parametrize(
    "rest", ["error {x}", "error: x", "error {{x}} y", "error @next {{x}}", "eror {{x}}"]
)
def test_a_malformed_comment_is_an_error(rest, errors_of):
    (error,) = errors_of(GOOD, f"// expected-{rest}")
    assert error.startswith("error: a.mlir:2:4: this comment must have the form")
    assert errors_of(GOOD, "// It has no expected-error comment.") == []


def test_a_refusal_is_a_remark(errors_of):
    fuse, plain = ["-p", "fuse-bn-add-relu-grad"], REFUSED.replace("COMMENT", "")
    comment = "// expected-remark {{FuseBnRelu did not apply}}"
    assert errors_of(REFUSED.replace("COMMENT", comment), options=fuse) == []
    assert len(errors_of(REFUSED.replace("COMMENT", comment))) == 1
    assert errors_of(plain, options=fuse) == []
    (error,) = errors_of(plain, options=[*fuse, "--pass-statistics"])
    assert "unexpected remark: FuseBnRelu" in error


@pytest.mark.parametrize("text", ["{{a {{(}} b}}", "{{a {{b}}"])
def test_a_bad_regular_expression(text, errors_of):
    (error,) = errors_of(f"{GOOD} // expected-error-re {text}")
    assert error.startswith("error: a.mlir:1:") and "regular expression" in error
