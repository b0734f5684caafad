"""Runs a seeded sample of torch's own operator samples through the back end, beside eager.

python tests/opinfo.py FIRST_SEED COUNT
"""

import random
import sys
import warnings
from contextlib import nullcontext

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch_support import saved_storages, unsaved_spoilt

DTYPES = (*[torch.float32] * 4, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
UNDEFINED = ("empty", "new_empty", "resize", "as_strided", "jiterator")
"""The starts of the names of ops whose results show unset memory."""


def _is_repeatable(op):
    is_random = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    return not (is_random or op.has_nondeterministic_output or op.name.startswith(UNDEFINED))


def draw(seed):
    """Returns an op, a type and one of its samples."""
    generator = random.Random(seed)
    while True:
        op, dtype = generator.choice(op_db), generator.choice(DTYPES)
        if op.supports_dtype(dtype, "cpu") and _is_repeatable(op):
            has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            has_gradient &= dtype in (torch.float32, torch.float64)
            if samples := list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient)):
                return op, dtype, generator.choice(samples)


def _forward(op, sample, backend):
    """Returns the sample's tensors, and the op's results."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = {n: x for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)}

    def call(tensors):
        first, args, kwargs = tree_unflatten(
            [tensors.get(n, x) for n, x in enumerate(leaves)], structure
        )
        return op.op(first, *args, **kwargs)

    torch.compiler.reset()
    results = tree_leaves((torch.compile(call, backend=backend) if backend else call)(tensors))
    return [*tensors.values()], results


def _gradients(tensors, results):
    ends = [y for y in results if getattr(y, "requires_grad", False)]
    starts = [x for x in tensors if x.requires_grad]
    if not (ends and starts):
        return []
    torch.manual_seed(0)
    slopes = [torch.randn(y.shape, dtype=y.dtype) for y in ends]
    return torch.autograd.grad(ends, starts, slopes, allow_unused=True)


def _compare(op, sample, backend):
    ours = _forward(op, sample, backend)
    with saved_storages() as saved:
        theirs = _forward(op, sample, None)
    their_slopes = _gradients(*theirs)
    # The back end that tells whether a sample can be traced reads what it likes.
    with unsaved_spoilt(ours, theirs, saved) if backend == "fusec" else nullcontext():
        our_slopes = _gradients(*ours)
    for a, b in zip([*ours[1], *our_slopes], [*theirs[1], *their_slopes], strict=True):
        torch.testing.assert_close(a, b, equal_nan=True, **_tolerances(b))


def _tolerances(expected):
    """Returns torch's tolerances, but judges a sum that cancels by the size of its neighbours."""
    if not isinstance(expected, torch.Tensor) or not expected.is_floating_point():
        return {}
    rtol, atol = torch.testing._comparison.default_tolerances(expected)
    sizes = expected.detach().to_dense().nan_to_num(0, 0, 0).abs()
    return {"rtol": rtol, "atol": max(atol, rtol * float(sizes.max()) if sizes.numel() else 0)}


def check(seed):
    """Checks a sample. Returns False if torch's own tracing, with no compiler, gets it wrong."""
    op, dtype, sample = draw(seed)
    try:
        _compare(op, sample, "fusec")
    except Exception as error:
        try:
            _compare(op, sample, "aot_eager")
        except Exception:
            return False
        error.add_note(f"seed {seed}: {op.name} {op.variant_test_name} {dtype} {sample.summary()}")
        raise
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    outcomes = []
    for seed in range(first, first + count):
        try:
            outcomes.append(check(seed))
        except Exception as error:
            outcomes.append(None)
            print(*error.__notes__, repr(error)[:400], sep="\n  ", flush=True)
    print(
        *(
            f"{outcomes.count(x)} {word}"
            for x, word in ((True, "right"), (None, "wrong"), (False, "untraceable"))
        ),
        sep=", ",
    )
