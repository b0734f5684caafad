"""Programs from neural networks: norms, softmaxes, activations, losses and optimisers."""

import math

import numpy as np
from workload import erf, normals, rows_and_vectors, workload

ROWS = {"small": (13, 200), "cache": (509, 768), "memory": (16_381, 1031)}
FLAT = {"small": (1001,), "cache": (300_007,), "memory": (16_000_057,)}
SCORES = {"small": (1, 4, 19, 19), "cache": (2, 12, 127, 127), "memory": (5, 12, 509, 509)}
LOGITS = {"small": (9, 101), "cache": (17, 32_003), "memory": (331, 50_257)}


def functional():
    import torch.nn.functional

    return torch.nn.functional


def jax_nn():
    import jax.nn

    return jax.nn


def _softmax(xp, x, axis=-1):
    weights = xp.exp(x - xp.amax(x, axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


@workload("programs", rows_and_vectors(2, 2), **ROWS)
def add_layer_norm(xp):
    def f(x, residual, gamma, beta):
        h = x + residual
        mean, var = h.mean(-1, keepdims=True), h.var(-1, keepdims=True)
        return (h - mean) / xp.sqrt(var + 1e-5) * gamma + beta

    return f


add_layer_norm.spellings["torch"] = lambda *_: (
    lambda x, residual, gamma, beta: functional().layer_norm(x + residual, gamma.shape, gamma, beta)
)


@add_layer_norm.spelt("loop")
def _(*_):
    from numba import prange

    def f(x, residual, gamma, beta):
        out = np.empty_like(x)
        width = x.shape[1]
        for i in prange(x.shape[0]):
            total = squares = np.float32(0)
            for j in range(width):
                out[i, j] = x[i, j] + residual[i, j]
                total += out[i, j]
            mean = np.float32(total / width)
            for j in range(width):
                squares += (out[i, j] - mean) * (out[i, j] - mean)
            scale = np.float32(1 / np.sqrt(squares / width + 1e-5))
            for j in range(width):
                out[i, j] = (out[i, j] - mean) * scale * gamma[j] + beta[j]
        return out

    return f


def _norm_grad_inputs(random, rows, width):
    dy, x, gamma = rows_and_vectors(2, 1)(random, rows, width)
    return [dy, x, gamma, x.mean(-1, keepdims=True), 1 / x.std(-1, keepdims=True)]


@workload("programs", _norm_grad_inputs, **ROWS)
def layer_norm_grad(xp):
    def f(dy, x, gamma, mean, inv_std):
        normalized, h = (x - mean) * inv_std, dy * gamma
        inner = (
            h - h.mean(-1, keepdims=True) - normalized * (h * normalized).mean(-1, keepdims=True)
        )
        return inv_std * inner, (dy * normalized).sum(0), dy.sum(0)

    return f


@layer_norm_grad.spelt("torch")
def _(*_):
    import torch

    return lambda dy, x, gamma, mean, inv_std: torch.ops.aten.native_layer_norm_backward(
        dy, x, gamma.shape, mean, inv_std, gamma, gamma, [True] * 3
    )


@workload("programs", rows_and_vectors(1, 1), **ROWS)
def rms_norm(xp):
    return lambda x, gamma: x * (1 / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) * gamma


rms_norm.spellings["torch"] = lambda *_: lambda x, g: functional().rms_norm(x, g.shape, g, 1e-6)


@workload(
    "programs",
    lambda random, *shape: [random.normal(*shape), *normals(2)(random, shape[1])],
    small=(1, 64, 7, 7),
    cache=(3, 128, 31, 31),
    memory=(13, 320, 63, 63),
)
def group_norm_silu(xp):
    def f(x, gamma, beta):
        groups = x.reshape(x.shape[0], 32, -1)
        centered = groups - groups.mean(-1, keepdims=True)
        scaled = centered / xp.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
        y = scaled.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
        return y / (1 + xp.exp(-y))

    return f


group_norm_silu.spellings["torch"] = lambda *_: (
    lambda x, gamma, beta: functional().silu(functional().group_norm(x, 32, gamma, beta))
)


@workload("programs", normals(1), **ROWS)
def softmax(xp):
    return lambda x: _softmax(xp, x)


softmax.spellings["torch"] = lambda *_: lambda x: x.softmax(-1)
softmax.spellings["jax"] = lambda *_: jax_nn().softmax


@workload(
    "programs",
    lambda random, *shape: [random.normal(*shape), np.tri(shape[-1], dtype=bool)],
    **SCORES,
)
def masked_softmax(xp):
    return lambda scores, mask: _softmax(xp, xp.where(mask, scores * 0.125, -math.inf))


masked_softmax.spellings["torch"] = lambda *_: (
    lambda scores, mask: (scores * 0.125).masked_fill_(~mask, -math.inf).softmax(-1)
)


@workload(
    "programs", normals(1), small=(1, 21, 11, 11), cache=(2, 21, 97, 97), memory=(3, 21, 513, 513)
)
def channel_softmax(xp):
    return lambda x: _softmax(xp, x, 1)


channel_softmax.spellings["torch"] = lambda *_: lambda x: x.softmax(1)


@workload("programs", normals(2), **SCORES)
def softmax_grad(xp):
    return lambda dy, y: y * (dy - (dy * y).sum(-1, keepdims=True))


@softmax_grad.spelt("torch")
def _(*_):
    import torch

    return lambda dy, y: torch.ops.aten._softmax_backward_data(dy, y, -1, torch.float32)


@workload("programs", normals(1), **LOGITS)
def log_softmax(xp):
    def f(x):
        shifted = x - x.max(-1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))

    return f


log_softmax.spellings["torch"] = lambda *_: lambda x: x.log_softmax(-1)
log_softmax.spellings["jax"] = lambda *_: jax_nn().log_softmax


@workload("programs", rows_and_vectors(1, 1), **ROWS)
def bias_gelu(xp):
    error_function = erf(xp)

    def f(x, bias):
        h = x + bias
        return 0.5 * h * (1 + error_function(h * 0.7071067811865476))

    return f


bias_gelu.spellings["torch"] = lambda *_: lambda x, bias: functional().gelu(x + bias)


@workload("programs", normals(2), **FLAT)
def gelu_tanh_grad(xp):
    def f(dy, x):
        t = xp.tanh(0.7978845608028654 * (x + 0.044715 * x**3))
        slope = 0.7978845608028654 * (1 + 0.134145 * x * x)
        return dy * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * slope)

    return f


@gelu_tanh_grad.spelt("torch")
def _(*_):
    import torch

    return lambda dy, x: torch.ops.aten.gelu_backward(dy, x, approximate="tanh")


@workload("programs", normals(1), small=(13, 200), cache=(131, 5504), memory=(2039, 11_008))
def swiglu(xp):
    def f(x):
        gate, up = xp.split(x, 2, axis=-1)
        return gate / (1 + xp.exp(-gate)) * up

    return f


@swiglu.spelt("torch")
def _(*_):
    def f(x):
        gate, up = x.chunk(2, -1)
        return functional().silu(gate) * up

    return f


@workload(
    "programs",
    lambda random, *shape: [random.normal(*shape), *normals(2)(random, *shape[-2:])],
    small=(1, 4, 9, 64),
    cache=(2, 12, 251, 64),
    memory=(4, 32, 1021, 128),
)
def rotary_embedding(xp):
    def f(q, cos, sin):
        half = q.shape[-1] // 2
        return q * cos + xp.concatenate([-q[..., half:], q[..., :half]], axis=-1) * sin

    return f


@workload(
    "programs",
    lambda random, rows, classes: [random.normal(rows, classes), random.integers(classes, rows)],
    **LOGITS,
)
def cross_entropy(xp):
    def f(logits, labels):
        shifted = logits - logits.max(-1, keepdims=True)
        log_total = xp.log(xp.exp(shifted).sum(-1))
        return (log_total - shifted[xp.arange(len(labels)), labels]).mean()

    return f


cross_entropy.spellings["torch"] = lambda *_: functional().cross_entropy


@workload("programs", lambda random, n: [random.normal(n), random.uniform(0, 1, n)], **FLAT)
def binary_cross_entropy(xp):
    return lambda x, y: (xp.maximum(x, 0) - x * y + xp.log1p(xp.exp(-xp.abs(x)))).mean()


binary_cross_entropy.spellings["torch"] = lambda *_: functional().binary_cross_entropy_with_logits


@workload("programs", normals(2), **FLAT)
def huber_loss(xp):
    def f(x, y):
        gap = xp.abs(x - y)
        return xp.where(gap < 1, 0.5 * gap * gap, gap - 0.5).mean()

    return f


huber_loss.spellings["torch"] = lambda *_: functional().huber_loss


@huber_loss.spelt("loop")
def _(*_):
    from numba import prange

    def f(x, y):
        total, half = 0.0, np.float32(0.5)
        for i in prange(len(x)):
            gap = abs(x[i] - y[i])
            total += half * gap * gap if gap < 1 else gap - half
        return total / len(x)

    return f


RATE, BETA1, BETA2, DECAY = 1e-3, 0.9, 0.999, 0.01


@workload(
    "programs",
    lambda random, n: [*normals(2)(random, n), random.uniform(1, 2, n), random.normal(n)],
    updates=(0, 1, 2),
    **FLAT,
)
def adamw_step(xp):
    def f(weight, m, v, grad):
        m *= BETA1
        m += (1 - BETA1) * grad
        v *= BETA2
        v += (1 - BETA2) * grad * grad
        weight *= 1 - RATE * DECAY
        weight -= RATE / (1 - BETA1) * m / (xp.sqrt(v) / math.sqrt(1 - BETA2) + 1e-8)
        return weight, m, v

    return f


@adamw_step.spelt("eager")
def _(weight, *_):
    import torch

    step = [torch.ones((), device=weight.device)]
    options = {"lr": RATE, "beta1": BETA1, "beta2": BETA2, "weight_decay": DECAY, "eps": 1e-8}

    def f(weight, m, v, grad):
        torch._fused_adamw_(
            [weight], [grad], [m], [v], [], step, amsgrad=False, maximize=False, **options
        )
        return weight, m, v

    return f


TENSORS = 40


@workload(
    "programs",
    lambda random, longest: [
        random.normal(longest * (n + 1) // TENSORS + n) for _ in range(3) for n in range(TENSORS)
    ],
    updates=tuple(range(2 * TENSORS)),
    small=(500,),
    cache=(20_000,),
    memory=(800_000,),
)
def momentum_step_40_tensors(xp):
    def f(*tensors):
        tensors = list(tensors)
        for n in range(TENSORS):
            tensors[TENSORS + n] *= 0.9
            tensors[TENSORS + n] += tensors[2 * TENSORS + n]
            tensors[n] -= RATE * tensors[TENSORS + n]
        return tuple(tensors[: 2 * TENSORS])

    return f


@momentum_step_40_tensors.spelt("eager")
def _(*_):
    import torch

    options = {"weight_decay": 0, "momentum": 0.9, "lr": RATE, "dampening": 0}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}

    def f(*tensors):
        weights, velocities, grads = (tensors[n * TENSORS :][:TENSORS] for n in range(3))
        torch._fused_sgd_(weights, grads, velocities, **options, **flags)
        return tensors[: 2 * TENSORS]

    return f
