"""A carried tensor that each step extends with a Concat grows in place."""

import numpy as np
import pytest
from onnx_models import check, model
from support import record
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusec.pipelines import Fuse
from fusec.transforms.control import growth

STOPS_ON_DATA = "more = Less(i, three)"


def growing(step, test="more = Identity(go)"):
    text = f"""g (int64 count, float[b, t, 3] start, float[b, 1, 3] x) => (float[] y, float[] z) {{
        y, z = Loop(count, {"yes" if test == STOPS_ON_DATA else '""'}, start, x) <
            body = step (int64 i, bool go, float[p, q, 3] a, float[p, 1, 3] row)
                => (bool more, float[p, r, 3] longer, float[p, 1, 3] next) {{
                {test}
                {step}
            }}
        >
    }}"""
    return model(text, yes=True, three=np.int64(3), one=np.int64([1]))


def calls(normal):
    return [
        {"count": np.array(n), "start": normal(b, t, 3), "x": normal(b, 1, 3)}
        for n, b, t in ((0, 2, 2), (1, 2, 4), (21, 4, 1), (5, 2, 0))
    ]


GROWING = {
    "appended": "next = Tanh(row) \n longer = Concat<axis = 1>(a, next)",
    "prepended": "next = Neg(row) \n longer = Concat<axis = -2>(next, row, a)",
    "read before": "next = ReduceSum(a, one) \n h = Tanh(next) \n longer = Concat<axis = 1>(a, h)",
    "read after": """longer = Concat<axis = 1>(a, row)
        old = ReduceSum(a, one)
        new = ReduceMax(longer, one)
        both = Add(old, new)
        next = Tanh(both)""",
}


@pytest.mark.parametrize("step", GROWING.values(), ids=GROWING)
def test_a_carried_tensor_grows_in_place(step, normal, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    rewritten = record(monkeypatch, growth._Rewrite, "run")
    session = check(growing(step), *calls(normal)[:3])
    assert rewritten
    Fuse().apply(
        Context(), fused := ModuleOp([session.general.compiled.executable.function.clone()])
    )
    (branch,) = (op for op in fused.walk() if op.name == "scf.if")
    assert [op.name for op in branch.true_region.ops] == ["graph.forget_shape", "scf.yield"]
    assert not any(op.name == "graph.update_slice" for op in fused.walk())


def test_a_loop_that_stops_on_data_grows_from_nothing(normal, monkeypatch, tmp_path, target):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    rewritten = record(monkeypatch, growth._Rewrite, "run")
    check(growing(GROWING["appended"], STOPS_ON_DATA), *calls(normal)[2:], target=target)
    assert rewritten


@pytest.mark.parametrize(
    "step",
    [
        "next = Neg(row) \n longer = Concat<axis = 1>(row, a, next)",
        "next = Neg(row) \n changed = Neg(a) \n longer = Concat<axis = 1>(changed, row)",
    ],
)
def test_a_tensor_whose_old_elements_move_or_change_is_copied(step, normal, monkeypatch):
    rewritten = record(monkeypatch, growth._Rewrite, "run")
    check(growing(step), *calls(normal)[:3])
    assert not rewritten
