"""Whole optimiser steps, over the parameters of ResNet-50 and BERT-base."""

import numpy as np
from workload import workload

from fusec import nn

RATE, MOMENTUM, DECAY, BETAS, EPSILON = 1e-3, 0.9, 0.01, (0.9, 0.999), 1e-8
STEP, SCALE, LIMIT, TRUST = 10, 1024.0, 1.0, 1e-3


def _resnet50():
    def convolution(outputs, inputs, side):
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(4 * width, inputs, 1)
        for _ in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(inputs := 4 * width, width, 1)
    return [*shapes, (1000, 2048), (1000,)]


def _bert_base():
    def linear(outputs, inputs):
        return [(outputs, inputs), (outputs,)]

    norm = [(768,), (768,)]
    layer = 4 * linear(768, 768) + norm + linear(3072, 768) + linear(768, 3072) + norm
    return [(30522, 768), (512, 768), (2, 768), *norm, *12 * layer, *linear(768, 768)]


MODELS = {"resnet50": _resnet50(), "bert": _bert_base()}


def optimizer(states, models, gradient_type=np.float32):
    """Returns a decorator that registers an optimiser's step for each of the models.

    A step takes `states` lists of tensors, the weights first, and then the gradients. It updates
    those lists.
    """

    def inputs(random, shapes):
        state = [random.uniform(0.5, 1, *shape) for _ in range(states) for shape in shapes]
        return [*state, *(random.normal(*shape).astype(gradient_type) for shape in shapes)]

    def on_tensors(step):
        def f(*tensors):
            count = len(tensors) // (states + 1)
            lists = [list(tensors[n * count :][:count]) for n in range(states + 1)]
            step(*lists)
            return tuple(tensor for each in lists[:-1] for tensor in each)

        return f

    def register(spellings):
        for model in models:
            made = workload(
                "training",
                inputs,
                updates=tuple(range(states * len(MODELS[model]))),
                name=f"{spellings.__name__.lower()}_{model}",
                **{f"{len(MODELS[model])} tensors": (MODELS[model],)},
            )(lambda xp: on_tensors(lambda *lists: spellings.formula(xp, *lists)))
            for name in {"nn", "eager", "torch"} & vars(spellings).keys():
                made.spellings[name] = lambda *_, name=name: on_tensors(getattr(spellings, name))

    return register


def _norm(xp, x):
    return xp.sqrt((x * x).sum())


def _adam_direction(xp, weight, m, v, gradient):
    m = BETAS[0] * m + (1 - BETAS[0]) * gradient
    v = BETAS[1] * v + (1 - BETAS[1]) * gradient * gradient
    first, second = (1 - beta**STEP for beta in BETAS)
    return m, v, m / first / (xp.sqrt(v / second) + EPSILON) + DECAY * weight


def _foreach_directions(weights, ms, vs, gradients):
    import torch

    torch._foreach_lerp_(ms, gradients, 1 - BETAS[0])
    torch._foreach_mul_(vs, BETAS[1])
    torch._foreach_addcmul_(vs, gradients, gradients, 1 - BETAS[1])
    roots = torch._foreach_sqrt(vs)
    torch._foreach_div_(roots, (1 - BETAS[1] ** STEP) ** 0.5)
    torch._foreach_add_(roots, EPSILON)
    directions = torch._foreach_mul(weights, DECAY)
    torch._foreach_addcdiv_(directions, ms, roots, 1 / (1 - BETAS[0] ** STEP))
    return directions


def _fused_adamw(weights, ms, vs, gradients, **more):
    import torch

    steps = [torch.tensor(float(STEP), device=weights[0].device)] * len(weights)
    options = {"lr": RATE, "beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON}
    flags = {"amsgrad": False, "maximize": False, "weight_decay": DECAY}
    torch._fused_adamw_(weights, gradients, ms, vs, [], steps, **options, **flags, **more)


@optimizer(2, ["resnet50"])
class Nesterov:
    def formula(xp, weights, velocities, gradients):
        for n, gradient in enumerate(gradients):
            gradient = gradient + DECAY * weights[n]
            velocities[n] = MOMENTUM * velocities[n] + gradient
            weights[n] = weights[n] - RATE * (gradient + MOMENTUM * velocities[n])

    def nn(weights, velocities, gradients):
        options = {"nesterov": True, "weight_decay": DECAY}
        nn.momentum_step(weights, gradients, velocities, RATE, MOMENTUM, **options)

    def eager(weights, velocities, gradients):
        import torch

        options = {"weight_decay": DECAY, "momentum": MOMENTUM, "lr": RATE, "dampening": 0}
        flags = {"nesterov": True, "maximize": False, "is_first_step": False}
        torch._fused_sgd_(weights, gradients, velocities, **options, **flags)

    def torch(weights, velocities, gradients):
        import torch

        gradients = torch._foreach_add(gradients, weights, alpha=DECAY)
        torch._foreach_mul_(velocities, MOMENTUM)
        torch._foreach_add_(velocities, gradients)
        torch._foreach_add_(gradients, velocities, alpha=MOMENTUM)
        torch._foreach_add_(weights, gradients, alpha=-RATE)


@optimizer(2, ["resnet50"])
class Lars:
    def formula(xp, weights, velocities, gradients):
        for n, gradient in enumerate(gradients):
            size = _norm(xp, weights[n])
            ratio = TRUST * size / (_norm(xp, gradient) + DECAY * size + 1e-5)
            velocities[n] = MOMENTUM * velocities[n] + (gradient + DECAY * weights[n]) * ratio
            weights[n] = weights[n] - RATE * velocities[n]

    def nn(weights, velocities, gradients):
        nn.lars_step(weights, gradients, velocities, RATE, MOMENTUM, weight_decay=DECAY)

    def torch(weights, velocities, gradients):
        import torch

        sizes, slopes = (torch.stack(torch._foreach_norm(each)) for each in (weights, gradients))
        ratios = TRUST * sizes / (slopes + DECAY * sizes + 1e-5)
        adapted = torch._foreach_add(gradients, weights, alpha=DECAY)
        torch._foreach_mul_(adapted, ratios.unbind())
        torch._foreach_mul_(velocities, MOMENTUM)
        torch._foreach_add_(velocities, adapted)
        torch._foreach_add_(weights, velocities, alpha=-RATE)


@optimizer(3, MODELS)
class AdamW:
    def formula(xp, weights, ms, vs, gradients):
        for n, tensors in enumerate(zip(weights, ms, vs, gradients, strict=True)):
            ms[n], vs[n], direction = _adam_direction(xp, *tensors)
            weights[n] = weights[n] - RATE * direction

    def nn(weights, ms, vs, gradients):
        nn.adamw_step(weights, gradients, ms, vs, STEP, RATE, BETAS, EPSILON, weight_decay=DECAY)

    eager = _fused_adamw

    def torch(weights, *others):
        import torch

        torch._foreach_add_(weights, _foreach_directions(weights, *others), alpha=-RATE)


@optimizer(3, ["bert"])
class Lamb:
    def formula(xp, weights, ms, vs, gradients):
        for n, tensors in enumerate(zip(weights, ms, vs, gradients, strict=True)):
            ms[n], vs[n], direction = _adam_direction(xp, *tensors)
            ratio = _norm(xp, weights[n]) / _norm(xp, direction)
            weights[n] = weights[n] - RATE * ratio * direction

    def nn(weights, ms, vs, gradients):
        nn.lamb_step(weights, gradients, ms, vs, STEP, RATE, BETAS, EPSILON, weight_decay=DECAY)

    def torch(weights, *others):
        import torch

        directions = _foreach_directions(weights, *others)
        above, below = (torch.stack(torch._foreach_norm(each)) for each in (weights, directions))
        torch._foreach_mul_(directions, (RATE * above / below).unbind())
        torch._foreach_sub_(weights, directions)


def _unscaled_and_clipped(gradients):
    """Returns float32 gradients, what to divide them by, and whether any overflowed."""
    import torch

    gradients = [gradient.float() for gradient in gradients]
    norm = torch.stack(torch._foreach_norm(gradients)).norm() / SCALE
    return gradients, SCALE * (norm / LIMIT).clamp(min=1), ~norm.isfinite()


@optimizer(3, ["resnet50"], np.float16)
class Mixed:
    """Unscales float16 gradients, clips them, and takes an AdamW step unless any overflowed."""

    def formula(xp, weights, ms, vs, gradients):
        gradients = [gradient.astype(weights[0].dtype) for gradient in gradients]
        norm = xp.sqrt(sum((each * each).sum() for each in gradients)) / SCALE
        factor, is_good = xp.minimum(LIMIT / norm, 1) / SCALE, xp.isfinite(norm)
        for n, old in enumerate(zip(weights, ms, vs, strict=True)):
            m, v, direction = _adam_direction(xp, *old, gradients[n] * factor)
            pairs = zip((old[0] - RATE * direction, m, v), old, strict=True)
            weights[n], ms[n], vs[n] = (xp.where(is_good, *pair) for pair in pairs)

    def nn(weights, ms, vs, gradients):
        norm = nn.global_norm(gradients) / SCALE
        more = {"gradient_scale": nn.clip_factor(norm, LIMIT) / SCALE, "skip": ~np.isfinite(norm)}
        nn.adamw_step(weights, gradients, ms, vs, STEP, RATE, weight_decay=DECAY, **more)

    def eager(weights, ms, vs, gradients):
        gradients, divisor, overflowed = _unscaled_and_clipped(gradients)
        _fused_adamw(weights, ms, vs, gradients, grad_scale=divisor, found_inf=overflowed.float())

    def torch(weights, ms, vs, gradients):
        import torch

        gradients, divisor, overflowed = _unscaled_and_clipped(gradients)
        for *old, gradient in zip(weights, ms, vs, gradients, strict=True):
            m, v, direction = _adam_direction(torch, *old, gradient / divisor)
            for tensor, new in zip(old, (old[0] - RATE * direction, m, v), strict=True):
                tensor.copy_(torch.where(overflowed, tensor, new))
