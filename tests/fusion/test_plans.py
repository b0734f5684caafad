"""A recorded plan is complete: it survives its text, and lowering decides nothing more."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array
from support import EXAMPLES, forbid_planning_in_lowering, lowered, record
from xdsl.context import Context

import fusec
from fusec import nn
from fusec.dialects import host
from fusec.dialects.function import entry_function
from fusec.dialects.parsing import parse
from fusec.fusion.engine.kernel_plans import KernelPlanner
from fusec.fusion.engine.regions import FormRegions
from fusec.lowering import to_loops
from fusec.lowering.to_loops import LowerToLoops
from fusec.onnx import InferenceSession
from fusec.pipelines import LOWERINGS, Compile, Fuse
from fusec.runtime.program import Program
from fusec.transforms.control import bufferize, guards, segments

SOURCES = sorted((EXAMPLES / "training").glob("*.mlir"))


@pytest.mark.parametrize("target_name", LOWERINGS)
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_lowering_plans_nothing(path, target_name, monkeypatch):
    module = parse(path.read_text())
    with monkeypatch.context() as patch:
        patch.setattr(FormRegions, "apply", lambda *_: None)
        Fuse(target=target_name).apply(Context(), module)
    text = str(module)  # Only a sort has a region before any is planned.
    assert text.count("= fusion.region") == text.count("= graph.sort") and "#fusion.plan" in text
    reparsed, planned = parse(str(module)), record(monkeypatch, KernelPlanner, "plan")
    for each in (module, reparsed):
        FormRegions().apply(Context(), each)
        LowerToLoops(target=target_name).apply(Context(), each)
    assert not planned
    assert module.is_structurally_equivalent(reparsed)


def test_a_plan_for_another_target_is_replaced(monkeypatch):
    module = parse((EXAMPLES / "training" / "layer_norm_grad.mlir").read_text())
    Fuse().apply(Context(), module)
    planned = record(monkeypatch, KernelPlanner, "plan")
    LOWERINGS["cuda"]().apply(Context(), module)
    assert len(planned) == 1


def text_program(normal, **options):
    """A barrier on an assigned argument, and a read of another that follows its assignment."""
    function = fusec.compile(
        """
    !v = tensor<300xf32>
    func.func @main(%x: !v, %y: !v, %z: !v, %at: tensor<2xi64>, %new: tensor<2xf32>) -> !v {
      %kept = graph.barrier %z
      %doubled = graph.add %kept, %kept
      graph.assign %z, %doubled
      graph.assign %y, %x
      %updated = graph.scatter %x, %new, %at
      graph.assign %x, %updated
      %sum = graph.add %updated, %y
      func.return %sum : !v
    }""",
        **options,
    )
    function.explain(normal(300), normal(300), normal(300), np.arange(2), normal(2))


def jitted_program(normal, **options):
    def layers(x, w):
        joined = np.concatenate([np.tanh(x)[:, :4], x.T.copy().T[:, 4:] * 2], 1)
        w -= 1
        return nn.softmax(joined[::2] @ w[::-1]) @ w.T

    fusec.jit(layers, **options).explain(normal(40, 16), normal(16, 24))


def onnx_program(normal, **options):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 16]) for name in "xy")
    graph = helper.make_graph(nodes, "layer", [x], [y], [from_array(normal(16, 16), "w")])
    InferenceSession(helper.make_model(graph), **options).explain({"x": normal(5, 16)})


@pytest.mark.parametrize("placement", ["native", "library", "unfused"])
@pytest.mark.parametrize("policy", ["profit", "all", "none"])
@pytest.mark.parametrize("target_name", LOWERINGS)
def test_fusion_is_decided_once(target_name, policy, placement, normal, request, monkeypatch):
    if target_name == "cuda":
        request.getfixturevalue("gpu")
    forbid_planning_in_lowering(monkeypatch.setattr)
    for program in (text_program, jitted_program, onnx_program):
        program(normal, target=target_name, policy=policy, placement={"matmul": placement})


def test_a_region_that_yields_a_value_twice_is_planned_before_lowering(monkeypatch):
    forbid_planning_in_lowering(monkeypatch.setattr)
    function = fusec.compile(
        """
        !t = tensor<3xf32>
        func.func @main(%x: !t) -> (!t, !t) {
          %a, %b = fusion.region : !t, !t do {
            %y = graph.neg %x
            fusion.yield %y, %y
          }
          func.return %a, %b : !t, !t
        }"""
    )
    first, second = function(np.ones(3, np.float32))
    assert first.tolist() == second.tolist() == [-1] * 3 and not np.shares_memory(first, second)


def test_fusion_is_decided_once_under_torch(monkeypatch):
    import torch

    forbid_planning_in_lowering(monkeypatch.setattr)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: (x * y.add_(1)).sum(0), backend="fusec")
    compiled(x := torch.ones(3, 5, requires_grad=True), torch.ones(3, 5)).sum().backward()
    assert x.grad.eq(2).all()


def test_each_pass_on_control_flow_runs_once(monkeypatch):
    steps = ("guard_sizes", guards), ("form_segments", segments), ("bufferize", bufferize)
    runs = [record(monkeypatch, owner, name) for name, owner in steps]
    repeats = record(monkeypatch, to_loops, "legalize")
    lowered(fusec.jit(np.negative), np.ones(3))
    assert [*map(len, runs)] == [1, 1, 1] and not repeats


@pytest.mark.parametrize("target_name", LOWERINGS)
def test_the_compile_pipeline_gives_the_program_that_runs(target_name, request, monkeypatch):
    if target_name == "cuda":
        request.getfixturevalue("gpu")
    text = """
    func.func @main(%x: tensor<16x16xf32>) -> tensor<16x16xf32> {
      %square = graph.matmul %x, %x
      %cube = graph.matmul %square, %x
      func.return %cube : tensor<16x16xf32>
    }"""
    programs = record(monkeypatch, Program, "__init__")
    fusec.compile(text, target=target_name)(np.ones((16, 16), np.float32))
    Compile(target_name).apply(Context(), module := parse(text))
    _, function = programs[-1]
    for op in function.walk():
        if isinstance(op, host.Launch | host.Gemm):
            op.attributes.clear()  # These are the summaries that a profile shows.
    assert function.body.is_structurally_equivalent(entry_function(module).body)
