"""Profiles name the modules of both passes, and torch's own profiler names the kernels."""

import pytest
import torch
from torch_support import assert_same, compiled

import fusec
from fusec import profiling, recycling


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.act = torch.nn.Tanh()

    def forward(self, x):
        return torch.special.i0e(self.act(x))


def test_each_use_of_a_part_has_its_own_module_and_torch_s_ops_have_rows(monkeypatch):
    for name in "floor_seconds", "fetch_seconds":
        monkeypatch.setattr(profiling, name, lambda *_: 0)
    model, x = (
        torch.nn.Sequential(Block(), Block(), Block()),
        torch.randn(30, 7, requires_grad=True),
    )
    (run := compiled(model))(x).sum().backward()
    with fusec.profile() as forward, torch.profiler.profile() as trace:
        y = run(x)
    with fusec.profile() as backward:
        (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_same([y, gradient], [model(x), *torch.autograd.grad(model(x).sum(), x)])

    (theirs,) = (row for row in forward.kernels if row.target == "torch")
    ours = [row for row in forward.kernels if "graph.tanh" in row.ops]
    assert sum(row.calls for row in ours) == 3
    assert {node for row in ours for node in row.nodes} >= {f"module {n}.act" for n in range(3)}
    line = f"{__file__}:{Block.forward.__code__.co_firstlineno + 1}"
    assert ours[0].lines == theirs.lines == [line]
    assert (theirs.title, theirs.calls) == ("in torch: aten.special_i0e", 3)
    assert (theirs.reads, theirs.bytes_written) == (["30x7xf32"], 3 * x.nbytes)
    named = {node for row in backward.kernels if row.target == "cpu" for node in row.nodes}
    assert {"module 0.act", "module 1.act"} <= named
    assert sum(event.name.startswith("fusec::graph.tanh") for event in trace.events()) == 3


def test_an_error_closes_its_range_in_torch_s_trace():
    run, table = compiled(lambda table, at: table[at] + 1), torch.ones(4, 3)
    with torch.profiler.profile() as trace:
        with pytest.raises(IndexError):
            run(table, torch.tensor([9, 1]))
        run(table, torch.tensor([0, 1]))
    ours = [event for event in trace.events() if event.name.startswith("fusec::")]
    assert ours and not any(event.cpu_children for event in ours)


def test_a_large_result_is_recycled_until_it_is_resized():
    run, x = compiled(torch.neg), torch.ones(300, 200)
    address = run(x).data_ptr()
    y, returned = run(x), len(recycling._heap.returned)
    assert y.data_ptr() == address
    assert_same(y.resize_(600, 200)[:300], -x)
    assert len(recycling._heap.returned) == returned + 1
