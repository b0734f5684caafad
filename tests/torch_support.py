"""Compares `torch.compile(..., backend="fusec")` with eager."""

import copy
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="fusec", dynamic=dynamic, options=options)


def assert_same(actual, expected, **tolerances):
    """Checks that the values, types and strides agree."""
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(a, b, equal_nan=True, **tolerances)
        if isinstance(b, torch.Tensor) and b.layout is torch.strided:
            steps = zip(a.stride(), b.stride(), b.shape, strict=True)
            assert all(x == y for x, y, size in steps if size > 1), (a.stride(), b.stride())


def check(function, *arguments, **options):
    """Runs the function compiled and eagerly on copies of the arguments, and compares those too."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    assert_same(compiled(function, **options)(*ours), function(*theirs))
    assert_same(ours, theirs)


def check_gradients(function, *arguments, **options):
    """Compares the results, and the gradients of a weighted sum of them, in float32's error."""

    def run(version):
        inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in arguments]
        results = tree_leaves(version(*inputs))
        loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in results)
        return results, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])

    (ours, our_slopes), (theirs, slopes) = run(compiled(function, **options)), run(function)
    assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    for a, b in zip(our_slopes, slopes, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5 * b.abs().max().item())


@contextmanager
def saved_storages():
    """Collects the address of each storage that autograd saves."""
    addresses = set()

    def pack(x):
        if x.layout is torch.strided:
            addresses.add(x.untyped_storage().data_ptr())
        return x.detach(), x._version

    def unpack(packed):
        if packed[0]._version != packed[1]:
            raise RuntimeError("a saved tensor was changed")
        return packed[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield addresses


@contextmanager
def unsaved_spoilt(ours, theirs, saved):
    """Overwrites for a while each of our tensors whose counterpart eager has not saved."""
    storages = [
        a.untyped_storage()
        for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True)
        if isinstance(b, torch.Tensor) and b.layout is torch.strided
        if b.untyped_storage().data_ptr() not in saved
    ]
    originals = [storage.clone() for storage in storages]
    for storage in storages:
        storage.fill_(0x41)
    try:
        yield
    finally:
        for storage, original in zip(storages, originals, strict=True):
            storage.copy_(original)


def state_of(model):
    return [[each.grad for each in model.parameters()], list(model.buffers())]


def small_convnet():
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))
