import numpy as np
import pytest
from support import EXAMPLES, assert_same

import fusec
from fusec.dialects.parsing import parse

ADD = """
!t = tensor<?x3xf32, #graph.dims<N>>
func.func @main(%a: !t, %b_1: !t) -> (!t, !t) {
  %sum = graph.add %a, %b_1
  func.return %sum, %a : !t, !t
}"""
ACCUMULATE = """
!t = tensor<?xf32, #graph.dims<N>>
func.func @main(%total: !t, %x: !t) -> !t {
  %new = graph.add %total, %x
  graph.assign %total, %new
  %old = graph.neg %total
  func.return %old : !t
}"""


def test_takes_text_a_path_or_a_module_and_leaves_the_module_alone(normal):
    path, x = EXAMPLES / "fill_mul_scale.mlir", normal(9)
    module = parse(path.read_text())
    before = str(module)
    for source in (path, path.read_text(), module):
        assert_same(fusec.compile(source)(x), x * 3)
    assert str(module) == before


def test_reads_a_file_as_windows_editors_save_it(tmp_path, normal):
    path, a = tmp_path / "añadir.mlir", normal(2, 3)
    path.write_bytes(
        ("// größe\n" + ADD).replace("\n", "\r\n").replace("  ", "\t").encode("utf-8-sig")
    )
    assert_same(fusec.compile(path)(a, a), (a + a, a))


def test_results_are_new_arrays(normal):
    compiled, a = fusec.compile(ADD), normal(50_000, 3)
    kept = [compiled(a, a + n) for n in range(4)]
    for n, (total, same) in enumerate(kept):
        assert_same((total, same), (a + (a + n), a))
        assert not np.shares_memory(same, a)


def test_any_layout_on_any_call(normal):
    compiled, b = fusec.compile(ADD), normal(20, 3)
    packed = np.zeros((20, 3), [("pad", "u1"), ("x", "f4")])
    packed["x"] = b
    unaligned = np.frombuffer(b"." + b.tobytes(), np.float32, offset=1).reshape(20, 3)
    layouts = [b, normal(3, 20).T, normal(40, 9)[::-2, 1:8:3], np.broadcast_to(b[0], (20, 3))]
    for a in [*layouts, packed["x"], unaligned, b.astype(">f4"), b.tolist(), b] * 2:
        assert_same(compiled(a, b)[0], np.asarray(a, np.float32) + b)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones((2, 3), "f4")], "takes 2 arguments, got 1"),
        (
            [np.ones((2, 3), "f4"), np.ones((2, 3))],
            r"argument 2 \(b_1\) must be f32\[N, 3\], got float64",
        ),
        ([np.ones((2, 3), "f4"), np.ones((5, 3), "f4")], r"with N = 2, got float32\[5, 3\]"),
        ([np.ones(3, "f4"), np.ones((2, 3), "f4")], r"argument 1 \(a\)"),
        (["text", None], r"argument 1 \(a\)"),
        ([np.ma.ones((2, 3), "f4")] * 2, "masked array"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(fusec.FusecError, match=f"^<string>:3:1: .*{message}"):
        fusec.compile(ADD)(*arguments)


@pytest.mark.parametrize("policy", ["profit", "none"])
def test_assignment_is_seen_only_by_the_caller(normal, policy):
    compiled = fusec.compile(ACCUMULATE, policy=policy)
    for run in (compiled, compiled.reference):
        total, x = normal(1000), normal(1000)
        before = total.copy()
        assert_same((run(total, x), total), (-before, before + x))


def test_overlapping_arguments_are_noticed_on_every_call(normal):
    compiled = fusec.compile(ACCUMULATE)
    compiled(normal(99_999), normal(99_999))
    x = normal(100_000)
    expected = x[1:] + x[:-1]
    compiled(x[1:], x[:-1])
    assert_same(x[1:], expected)


def test_a_read_only_array_is_not_assigned_to(normal):
    compiled, total = fusec.compile(ACCUMULATE), normal(5)
    compiled(total, normal(5))
    total.flags.writeable = False
    with pytest.raises(fusec.FusecError, match="read-only"):
        compiled(total, normal(5))


def test_a_requirement_on_symbolic_sizes_is_checked_when_they_are_known(normal):
    compiled = fusec.compile("""func.func @f(%x: tensor<?xf32, #graph.dims<N>>) -> tensor<4xf32> {
      %y = graph.slice %x {start = [N - 4], size = [4]}
      func.return %y : tensor<4xf32>
    }""")
    assert_same(compiled(x := normal(9)), x[-4:])
    with pytest.raises(fusec.FusecError, match=r"<string>:2:7: graph.slice: .* leave f32\[3\]"):
        compiled(normal(3))


def test_an_unknown_policy_is_refused_before_the_first_call():
    with pytest.raises(fusec.FusecError, match="unknown fusion policy 'some'"):
        fusec.compile(ADD, policy="some")
