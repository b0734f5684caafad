"""bfloat16 layers are as accurate as eager's, use the dot instruction, and store bfloat16."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import compiled
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.contraction import Contract
from fusec.frontends.torch.parts import Part
from fusec.pipelines import Fuse


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        *layers, last = self.layers
        heads = (layer(x).unflatten(2, (2, 32)).transpose(1, 2) for layer in layers)
        return last(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def convolutions():
    stem = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*stem, nn.Conv2d(32, 32, 3, padding=1))


MODELS = {"attention": (Attending, (3, 19, 64)), "convolutions": (convolutions, (2, 3, 9, 11))}
on_both = pytest.mark.parametrize(("build", "shape"), MODELS.values(), ids=MODELS)


def assert_as_accurate(ours, theirs, exact):
    for a, b, wanted in zip(ours, theirs, exact, strict=True):
        assert a.dtype is b.dtype
        assert (a - wanted).norm() <= 2 * (b - wanted).norm()


@on_both
def test_frozen_inference(build, shape):
    narrow, x = build().eval().bfloat16(), torch.randn(shape).bfloat16()
    with torch.no_grad():
        exact = copy.deepcopy(narrow).float()(x.float())
        assert_as_accurate([compiled(narrow, freeze=True)(x)], [narrow(x)], [exact])


def test_training_attention_under_autocast():
    model, x, results = Attending(), torch.randn(3, 19, 64), []
    for run, is_cast in (compiled(model), True), (model, True), (model, False):
        with torch.autocast("cpu", enabled=is_cast):
            y = run(x)
        results.append([y, *torch.autograd.grad(y, [each.weight for each in model.layers], x)])
    assert_as_accurate(*results)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(9)], ids=str)
def test_a_norm_with_wide_weights_saves_wide_statistics(norm):
    """The mean is so far from zero that rounding it would move every normalised value."""
    x, dy = (torch.randn(2, 3, 4, 5, 9) + 20).bfloat16()
    runs = (compiled(norm), x), (norm, x.clone()), (norm, x.float())
    slopes = [torch.autograd.grad(f(a.requires_grad_()), a, dy.to(a.dtype) - 19) for f, a in runs]
    assert_as_accurate(*slopes)


@on_both
def test_layers_use_dots_and_store_no_wide_activations(build, shape, monkeypatch):
    functions, function = [], Part.function
    monkeypatch.setattr(
        Part, "function", lambda part: functions.append(function(part)) or function(part)
    )
    with torch.no_grad():
        compiled(build().eval().bfloat16())(torch.randn(shape).bfloat16())
    Fuse(target="cpu", processor="zen5").apply(Context(), module := ModuleOp(functions))
    layers = [op for op in module.walk() if isinstance(op, Contract) and op.blocked is None]
    assert layers and all(op.dot == "bf16" for op in layers)
    regions = (op for op in module.walk() if isinstance(op, FusionRegion))
    stored = [str(x.type) for op in regions for x in op.results]
    assert not [each for each in stored if re.match(rf"tensor<{shape[0]}x.*xf32>", each)]


def test_a_convolution_with_a_dynamic_window_reads_only_that():
    x, w = torch.ones(2, 3, 24, 7).bfloat16(), torch.ones(3, 8, 5, 3).bfloat16()
    x[0, 0, 10, 4] = torch.nan
    function = torch.compile(lambda x, w: F.conv_transpose2d(x, w), backend="fusec", dynamic=True)
    assert torch.equal(function(x, w).isnan(), F.conv_transpose2d(x.double(), w.double()).isnan())


def test_the_gradient_of_dynamic_groups_reads_only_their_windows():
    x, w = torch.ones(2, 15, 13, 11).bfloat16(), torch.ones(51, 5, 3, 3).bfloat16().requires_grad_()
    x[0, 0, 0, 10] = torch.nan

    def convolve(x, w):
        return F.conv2d(x, w, padding=1, dilation=2, groups=3)

    results = torch.compile(convolve, backend="fusec", dynamic=True)(x, w), convolve(x, w)
    ours, eager = (torch.autograd.grad(y.sum(), w)[0].isnan() for y in results)
    assert torch.equal(ours, eager)
