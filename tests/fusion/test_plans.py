"""A recorded plan is complete: it survives its text, and lowering decides nothing more."""

import pytest
from support import EXAMPLES, record
from xdsl.context import Context

from fusec.dialects.parsing import parse
from fusec.fusion.engine.kernel_plans import KernelPlanner
from fusec.fusion.engine.regions import FormRegions
from fusec.lowering.to_loops import LowerToLoops
from fusec.pipelines import LOWERINGS, Fuse

SOURCES = sorted((EXAMPLES / "training").glob("*.mlir"))


@pytest.mark.parametrize("target_name", LOWERINGS)
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_lowering_plans_nothing(path, target_name, monkeypatch):
    module = parse(path.read_text())
    with monkeypatch.context() as patch:
        patch.setattr(FormRegions, "apply", lambda *_: None)
        Fuse(target=target_name).apply(Context(), module)
    assert "fusion.region" not in str(module) and "#fusion.plan" in str(module)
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
