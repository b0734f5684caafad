"""The option `freeze`: weights are packed once, are never mixed up, and are not left stale."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn

from fusec.api.torch import calls, freezing
from fusec.dialects.graph.parameters import parameters_in
from fusec.programs import cpu


def frozen(model, **options):
    return torch.compile(model, backend="fusec", options={"freeze": True, **options})


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def packed(monkeypatch):
    """Has the arrays of each part whose weights have been prepared."""
    found, prepare = [], calls.Executable

    def recording(*arguments):
        executable = prepare(*arguments)
        found.append([op.array for op in parameters_in(executable.weights.prepared)])
        return executable

    monkeypatch.setattr(calls, "Executable", recording)
    return found


class Gated(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.gate(x).relu() * self.up(x))


def normed_convolution():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    model(torch.randn(2, 8, 9, 9) + 1)
    return model.eval()


def check(compiled, model, x):
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_batch_norm_is_folded_and_its_new_statistics_are_seen(packed):
    model, x = normed_convolution(), torch.randn(2, 8, 9, 9)
    check(compiled := frozen(model), model, x)
    assert sorted(array.size for array in packed[0]) == [16, 16 * 8 * 9]
    model.train()(x + 3)
    check(compiled, model.eval(), x)


def test_siblings_are_merged_and_packed_once_for_every_shape(packed):
    compiled = frozen(model := Gated())
    for rows in (5, 7, 9, 1):
        check(compiled, model, torch.randn(rows, 32))
    matrices = [{id(x): x.size for x in arrays if x.ndim > 2} for arrays in packed]
    assert len(matrices) == 3 and matrices[0] == matrices[1] == matrices[2]
    assert sorted(matrices[0].values()) == [64 * 32, 2 * 64 * 32]


def test_instances_share_a_graph_but_not_their_weights(packed):
    blocks, x = [Gated() for _ in range(4)], torch.randn(5, 32)
    compiled = [*map(frozen, blocks)]
    for _ in range(3):
        for pair in zip(compiled, blocks, strict=True):
            check(*pair, x)
    assert len(packed) == len(blocks)


def test_equal_layers_are_lowered_once(monkeypatch, tmp_path, packed):
    lowered, lower = [], cpu.lower
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "lower", lambda *given: lowered.append(given) or lower(*given))
    model = nn.Sequential(*(Gated(256) for _ in range(4)))
    check(frozen(model), model, torch.randn(256, 256))
    # The last layer is a part of its own kind, since the caller gets its result.
    assert len(packed) == 4 and len(lowered) == 2


def test_autocast_narrows_a_weight_once_for_all_its_uses(packed):
    model, x = nn.Sequential(*[Gated(256)] * 3), torch.randn(256, 256)
    with torch.autocast("cpu"):
        ours, theirs = frozen(model)(x), model(x)
    assert (ours - model(x)).norm() <= 2 * (theirs - model(x)).norm()
    matrices = {id(array): array.size for arrays in packed for array in arrays if array.ndim > 1}
    assert len(packed) > 1 and sum(matrices.values()) == 3 * 256 * 512


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "in place": lambda model: model.up.weight.mul_(2),
    "through a view": lambda model: model.down.weight[3].zero_(),
    "load_state_dict": lambda model: model.load_state_dict(Gated().state_dict()),
    "new data": lambda model: setattr(model.gate.weight, "data", torch.randn(64, 32)),
    "new parameter": lambda model: setattr(model.up, "bias", nn.Parameter(torch.randn(64))),
    "fused optimiser": fused_step,
    "compiled update": lambda model: frozen(lambda x: x.add_(1))(model.up.weight),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_is_packed_again(change):
    model, x = Gated(), torch.randn(5, 32)
    check(compiled := frozen(model), model, x)
    change(model)
    check(compiled, model, x)


@pytest.mark.parametrize("name", ["in place", "new parameter"])
def test_a_weight_that_keeps_changing_becomes_an_argument(packed, name):
    compiled, x = frozen(model := Gated()), torch.randn(5, 32)
    for _ in range(6):
        CHANGES[name](model)
        check(compiled, model, x)
    assert len(packed) == 3 and packed[-1]


def test_a_weight_that_seldom_changes_stays_frozen(packed):
    compiled, x = frozen(model := Gated()), torch.randn(5, 32)
    for _ in range(4):
        model.up.weight.add_(0.01)
        for _ in range(freezing.FEWEST_CALLS):
            check(compiled, model, x)
    assert len(packed) == 4 and len({len(arrays) for arrays in packed}) == 1


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("total", torch.zeros(3, 16))

    def forward(self, x):
        return self.total.add_(super().forward(x)) * 2


def test_a_buffer_that_the_graph_changes_is_not_frozen(capsys):
    model, x = Counting(), torch.randn(3, 16)
    compiled = frozen(model, explain=True)
    for step in (1, 2, 3):
        torch.testing.assert_close(compiled(x), 2 * step * nn.Linear.forward(model, x))
    assert re.findall(r"frozen weights: (\d+)", capsys.readouterr().out) == ["2"]


def test_a_graph_that_needs_gradients_is_not_frozen(packed):
    model, x = Gated(), torch.randn(5, 32)
    with torch.enable_grad():
        slopes = [torch.autograd.grad(f(x).sum(), model.up.weight) for f in (frozen(model), model)]
    torch.testing.assert_close(*slopes)
    assert not packed


class Unusual(nn.Module):
    """Has tied and transposed weights, a scalar, and weights in a branch, in torch and returned."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
        self.head.weight = self.table.weight
        self.turned, self.gain = (
            nn.Parameter(torch.randn(16, 16).t()),
            nn.Parameter(torch.tensor(2.0)),
        )
        self.register_buffer("is_kept", torch.rand(16) > 0.3)

    def forward(self, ids):
        x = self.table(ids) * self.gain * self.is_kept
        x = torch.cond(ids[0] > 9, lambda x: x @ self.turned, lambda x: x - 1, (x,))
        return self.head(x) + self.turned.median(), self.turned.t(), self.turned * 2


def test_unusual_uses_of_weights():
    model = Unusual()
    compiled = torch.compile(model, backend="fusec", dynamic=True, options={"freeze": True})
    for ids in map(torch.tensor, ([3, 19, 4], [12, 0, 1, 1, 7], [12, 2])):
        torch.testing.assert_close(results := compiled(ids), model(ids), rtol=1e-4, atol=1e-4)
        results[2].zero_()
    assert results[1].data_ptr() == model.turned.data_ptr()


def test_inference_tensors_are_frozen(packed):
    with torch.inference_mode():
        check(frozen(model := Gated()), model, torch.randn(5, 32))
    assert len(packed) == 1


def test_packed_weights_go_with_the_model(packed):
    frozen(model := Gated())(torch.randn(5, 32))
    model.up.weight.untyped_storage().resize_(0)
    arrays = [*map(weakref.ref, packed.pop())]
    del model
    gc.collect()
    gc.collect()
    assert arrays and not any(array() is not None for array in arrays)
