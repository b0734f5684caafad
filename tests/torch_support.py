"""Compares `torch.compile(..., backend="fusec")` with eager."""

import copy

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="fusec", dynamic=dynamic, options=options)


def assert_same(actual, expected, **tolerances):
    """Values, types and strides."""
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(a, b, equal_nan=True, **tolerances)
        if isinstance(b, torch.Tensor) and b.layout is torch.strided:
            steps = zip(a.stride(), b.stride(), b.shape, strict=True)
            assert all(x == y for x, y, size in steps if size > 1), (a.stride(), b.stride())


def check(function, *arguments, **options):
    """Runs both on copies of the arguments, and compares those afterwards too."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    assert_same(compiled(function, **options)(*ours), function(*theirs))
    assert_same(ours, theirs)


def state_of(model):
    return [[each.grad for each in model.parameters()], list(model.buffers())]


def small_convnet():
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))
