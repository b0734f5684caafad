"""The report's launches are those that run."""

import numpy as np
import pytest
from cuda_on_cpu import record_launches
from support import assert_close

import fusec
from fusec.dialects import host

SOURCES = {
    "partial sums": ("graph.sum %a", (1000, 300), "f32"),
    "packing": ("graph.matmul %a, %b", (200, 200), "200x200xf32"),
    "rows": ("nn.softmax %a", (50, 300), "50x300xf32"),
    "columns": ("nn.softmax %a {axis = 0}", (3000, 20), "3000x20xf32"),
}
RECURRENCE = """!row = tensor<1x70xf32>
func.func @main(%first: !row, %w: tensor<70x70xf32>) -> !row {
  %0 = graph.size {value = 0} : i64
  %1 = graph.size {value = 1} : i64
  %steps = graph.size {value = 5} : i64
  %last = scf.for %i = %0 to %steps step %1 iter_args(%h = %first) -> (!row) : i64 {
    %product = graph.matmul %h, %w
    %next = graph.tanh %product
    scf.yield %next : !row
  }
  func.return %last : !row
}"""


def compiled_for(name, target):
    body, shape, result = SOURCES[name]
    source = f"""func.func @main(%a: tensor<{shape[0]}x{shape[1]}xf32>) -> tensor<{result}> {{
        %b = graph.neg %a  %y = {body}  func.return %y : tensor<{result}> }}"""
    return fusec.compile(source, target=target, placement={"matmul": "native"}), shape


@pytest.mark.parametrize("name", SOURCES)
def test_the_launches_are_those_of_the_program_that_runs(normal, name):
    compiled, shape = compiled_for(name, "cpu")
    compiled(x := normal(*shape))
    ((program,),) = compiled.executable.programs.values()
    launches = (op for op in program.function.walk() if isinstance(op, host.Launch))
    listed = compiled.explain(x).launches
    assert [x.calls for x in listed] == [[call.kernel for call in x.calls] for x in launches]
    works = [launch.work for launch in listed]
    assert (works[0] == "packs an operand of graph.matmul") == (name == "packing")
    assert name != "partial sums" or "partial results" in works[1]


@pytest.mark.parametrize("name", SOURCES)
def test_a_gpu_is_given_as_many_launches_as_are_listed(normal, name, gpu, monkeypatch):
    compiled, shape = compiled_for(name, "cuda")
    launches = record_launches(monkeypatch, gpu)
    compiled(x := normal(*shape))
    assert len(launches) == len(compiled.explain(x).launches)


def test_a_launch_in_a_loop_runs_at_each_step(normal, gpu, monkeypatch):
    compiled = fusec.compile(RECURRENCE, target="cuda", placement={"matmul": "native"})
    launches = record_launches(monkeypatch, gpu)
    compiled(*(arrays := (normal(1, 70), normal(70, 70))))
    assert len(launches) == sum(5 if x.within else 1 for x in compiled.explain(*arrays).launches)


def test_an_invariant_matrix_is_packed_before_the_loop(normal):
    compiled, h, w = fusec.compile(RECURRENCE), normal(1, 70), normal(70, 70) / 8
    report = compiled.explain(h, w)
    (packing,) = (launch for launch in report.launches if "packs" in launch.work)
    (step,) = (launch for launch in report.launches if launch.within)
    assert not packing.within and step.within == report.kernels[step.kernel].within
    assert step.within[0].startswith("the for loop at ") and step.within[0].endswith(":6:3")
    assert "(1 in loops or branches)" in str(report) and "scf.for" in report.dot()
    expected = h.astype(np.float64)
    for _ in range(5):
        expected = np.tanh(expected @ w)
    assert_close(compiled(h, w), expected, 4e-6)
