"""Optimisers against torch's, or against their formulas in float64."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, check_close, lowered, tensors

import fusec
from fusec import nn

pytestmark = pytest.mark.usefixtures("target")
SHAPES = [(150, 200), (200,), (7,), (16, 3, 3, 3), (130, 131), (40_003,)]


@pytest.fixture
def draw(normal):
    return lambda: [normal(*shape) for shape in SHAPES]


def zeros():
    return [np.zeros(shape, np.float32) for shape in SHAPES]


def check_against_torch(draw, step, optimizer, states, launches):
    weights, state = draw(), [zeros() for _ in range(states)]
    theirs, jitted = tensors(*weights), fusec.jit(step)
    reference = optimizer(theirs)
    for number in (1, 2, 3):
        for weight, gradient in zip(theirs, tensors(*(gradients := draw())), strict=True):
            weight.grad = gradient
        reference.step()
        jitted(weights, [4 * each for each in gradients], *state, number)
    assert_close(tuple(weights), tuple(each.numpy() for each in theirs))
    assert lowered(jitted, weights, gradients, *state, 4) == (launches, 0)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_with_loss_scale_and_weight_decay(draw, nesterov):
    options = {"nesterov": nesterov, "weight_decay": 0.1}
    check_against_torch(
        draw,
        lambda w, g, v, _: nn.momentum_step(w, g, v, 0.1, 0.9, gradient_scale=0.25, **options),
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9, **options),
        states=1,
        launches=1,
    )


@pytest.mark.parametrize(
    ("ours", "theirs"), [(nn.adam_step, torch.optim.Adam), (nn.adamw_step, torch.optim.AdamW)]
)
def test_adam(draw, ours, theirs):
    check_against_torch(
        draw,
        lambda *arguments: ours(*arguments, 0.01, weight_decay=0.1, gradient_scale=0.25),
        lambda weights: theirs(weights, 0.01, weight_decay=0.1),
        states=2,
        launches=2,  # The first works out the bias corrections.
    )


def lamb(weights, gradients, first, second, step):
    for w, g, m, v in zip(weights, gradients, first, second, strict=True):
        m[...] = 0.9 * m + (1 - 0.9) * g
        v[...] = 0.999 * v + (1 - 0.999) * g * g
        update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8) + 0.01 * w
        above, below = np.sqrt((w * w).sum()), np.sqrt((update * update).sum())
        w -= 0.05 * np.where((above > 0) & (below > 0), above / below, 1) * update


def lars(weights, gradients, velocities, unused, step):
    for w, g, v in zip(weights, gradients, velocities, strict=True):
        size, slope = np.linalg.norm(w), np.linalg.norm(g)
        ratio = np.where((size > 0) & (slope > 0), 0.02 * size / (slope + 0.1 * size + 1e-5), 1)
        v[...] = 0.9 * v + (g + 0.1 * w) * ratio
        w -= 0.5 * v


@pytest.mark.parametrize(
    ("step", "formula"),
    [
        (lambda *a: nn.lamb_step(*a, 0.05), lamb),
        (lamb, lamb),
        (lambda w, g, v, *_: nn.lars_step(w, g, v, 0.5, trust=0.02, weight_decay=0.1), lars),
        (lars, lars),
    ],
    ids=["lamb", "lamb in NumPy", "lars", "lars in NumPy"],
)
def test_steps_that_need_each_tensor_s_norm(draw, step, formula):
    ours, jitted = [draw(), zeros(), zeros()], fusec.jit(step)
    ours[0][2][...] = 0
    theirs = [[x.astype(np.float64) for x in each] for each in ours]
    for number in (1, 2):
        gradients = draw()
        jitted(ours[0], gradients, *ours[1:], number)
        formula(theirs[0], [x.astype(np.float64) for x in gradients], *theirs[1:], number)
    assert_close(*(tuple(itertools.chain(*each)) for each in (ours, theirs)))
    launches = 3 + (step is not lamb and formula is lamb)  # One more for the bias corrections.
    assert lowered(jitted, ours[0], gradients, *ours[1:], 3) == (launches, 0)


@pytest.mark.parametrize("shape", [(300, 400), (100_000,)])
def test_lamb_on_one_tensor_stores_no_update(normal, shape):
    ours, jitted = [[np.abs(normal(*shape))] for _ in range(4)], fusec.jit(nn.lamb_step)
    theirs = [[x.astype(np.float64)] for (x,) in ours]
    jitted(*ours, 2, 0.05)
    lamb(*theirs, 2)
    assert_close(*(tuple(itertools.chain(*each)) for each in (ours, theirs)))
    assert lowered(jitted, *ours, 2, 0.05)[1] == 0


def test_tensors_that_differ_only_in_type_layout_or_constant_keep_their_own_kernels(normal):
    def scaled(arrays):
        factors = [2, 2, 2, 2, 3, 2, -0.0, 0.0]
        return tuple(x * k / np.abs(x).sum() for x, k in zip(arrays, factors, strict=True))

    arrays = [normal(130, 130) for _ in range(8)]
    arrays[1], arrays[2], arrays[5] = arrays[1].T, arrays[2].astype(np.float64), arrays[0]
    found, expected = fusec.jit(scaled)(arrays), scaled(arrays)
    assert_close(found, expected)
    assert_same(found[6:], expected[6:])


@pytest.mark.parametrize("limit", [1.0, 1e6])
def test_clipping(draw, limit):
    gradients, jitted = draw(), fusec.jit(nn.clip_by_global_norm)
    norm = np.sqrt(sum((x.astype(np.float64) ** 2).sum() for x in gradients))
    clipped, found = jitted(gradients, limit)
    assert_close((found, *clipped), (norm, *(x * min(limit / norm, 1) for x in gradients)))
    assert lowered(jitted, gradients, limit) == (3, 0)


def mixed_precision_step(weights, gradients, first, second, step, scale, good_steps):
    norm = nn.global_norm(gradients) / scale
    overflowed = ~np.isfinite(norm)
    step += np.where(overflowed, 0, 1)
    factor = nn.clip_factor(norm, 1.0) / scale
    nn.adamw_step(weights, gradients, first, second, step, gradient_scale=factor, skip=overflowed)
    nn.update_loss_scale(scale, good_steps, overflowed, interval=2)


def spelt_out_step(weights, gradients, first, second, step, scale, good_steps):
    """The same, with the overflow check and the unscaling apart, as frameworks have them."""
    gradients = [gradient.astype(np.float32) * (1 / scale) for gradient in gradients]
    overflowed = (sum(nn.float_status(gradient) for gradient in gradients) > 0)[0]
    norm = np.sqrt(sum((gradient * gradient).sum() for gradient in gradients))
    clipped = [gradient * np.minimum(1 / norm, 1) for gradient in gradients]
    step += np.where(overflowed, 0, 1)
    nn.adamw_step(weights, clipped, first, second, step, skip=overflowed)
    nn.update_loss_scale(scale, good_steps, overflowed, interval=2)


@pytest.mark.parametrize("function", [mixed_precision_step, spelt_out_step])
def test_a_mixed_precision_step_takes_three_launches(draw, function):
    weights, moments, jitted = draw(), [zeros(), zeros()], fusec.jit(function)
    counters = [np.zeros((), np.int64), np.array(64, np.float32), np.zeros((), np.int32)]
    theirs = tensors(*weights)
    reference, scales = torch.optim.AdamW(theirs), []
    for is_bad in (False, True, False, False, False):
        gradients = [(x * counters[1]).astype(np.float16) for x in draw()]
        if is_bad:
            gradients[4][-1, -1] = np.inf
        else:
            for weight, gradient in zip(theirs, tensors(*gradients), strict=True):
                weight.grad = gradient / float(counters[1])
            torch.nn.utils.clip_grad_norm_(theirs, 1)
            reference.step()
        jitted(weights, gradients, *moments, *counters)
        scales.append(float(counters[1]))
    assert (scales, counters[0]) == ([64, 32, 32, 64, 64], 4)
    assert_close(tuple(weights), tuple(each.numpy() for each in theirs))
    assert lowered(jitted, weights, gradients, *moments, *counters) == (3, 0)


def test_hundreds_of_tensors_take_three_launches_too(normal):
    shapes = [(3 + n % 40, 1 + n) for n in range(300)]
    lists = [[normal(*shape) for shape in shapes] for _ in range(4)]
    counters = [np.zeros((), np.int64), np.array(64, np.float32), np.zeros((), np.int32)]
    assert lowered(fusec.jit(mixed_precision_step), *lists, *counters)[0] == 3


def test_a_step_runs_unjitted_too(draw):
    ours, gradients = [draw(), zeros(), zeros()], draw()
    theirs = [[x.copy() for x in each] for each in ours]
    nn.adamw_step(theirs[0], gradients, *theirs[1:], 1)
    fusec.jit(nn.adamw_step)(ours[0], gradients, *ours[1:], 1)
    assert_same(tuple(ours[0]), tuple(theirs[0]))


def test_lists_of_unequal_lengths_are_refused(draw):
    with pytest.raises(fusec.FusecError, match=r"have the lengths \[6, 5, 6\]"):
        fusec.jit(nn.momentum_step)(draw(), draw()[1:], zeros(), 0.1)


def test_pooled_totals_that_share_a_kernel_with_their_producers(target, normal):
    def norm(a, b):
        return nn.global_norm([a.T @ b, a, b, a[1:], a.T * a[:, 0]])

    check_close(norm, normal(128, 64), normal(128, 10))
