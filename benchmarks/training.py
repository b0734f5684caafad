"""The rest of a training step, at the shapes of ResNet-50 and BERT-base."""

import numpy as np
from workload import normals, rows_and_vectors, workload

from fusec import nn

EPSILON, RATE, GROUPS, VOCABULARY = 1e-5, 0.1, 32, 30522
TOKENS = {"8x128": (1024, 768), "32x512": (16384, 768)}
IMAGES = {"1x256x56x56": (1, 256, 56, 56), "32x512x28x28": (32, 512, 28, 28)}


def training(inputs, sizes, ours, theirs=None, **options):
    """Registers a workload. `ours` is from fusec.nn, and `theirs` takes torch and the arguments."""

    def in_torch(*_):
        import torch

        return lambda *tensors: theirs(torch, *tensors)

    def register(formula):
        made = workload("training", inputs, **options, **sizes)(formula)
        made.spellings |= {"nn": lambda *_: ours} | ({"torch": in_torch} if theirs else {})
        return made

    return register


def _normalized(xp, x, axes):
    deviation = x - x.mean(axes, keepdims=True)
    inv_std = 1 / xp.sqrt((deviation * deviation).mean(axes, keepdims=True) + EPSILON)
    return deviation * inv_std, inv_std


def _norm_gradient(scaled, normalized, inv_std, axes):
    slope = (scaled * normalized).mean(axes, keepdims=True)
    return inv_std * (scaled - scaled.mean(axes, keepdims=True) - normalized * slope)


@training(rows_and_vectors(2, 1), TOKENS, nn.layer_norm_grad)
def layer_norm_grad(xp):
    def f(dy, x, gamma):
        normalized, inv_std = _normalized(xp, x, -1)
        dx = _norm_gradient(dy * gamma, normalized, inv_std, -1)
        return dx, (dy * normalized).sum(0), dy.sum(0)

    return f


@layer_norm_grad.spelt("eager")
def _(dy, x, gamma):
    """Returns torch's gradient, with the statistics that its forward pass would have saved."""
    import torch

    _, mean, inv_std = torch.native_layer_norm(x, gamma.shape, gamma, gamma, EPSILON)
    backward = torch.ops.aten.native_layer_norm_backward
    return lambda *_: backward(dy, x, gamma.shape, mean, inv_std, gamma, gamma, [True] * 3)


@training(rows_and_vectors(2, 1), TOKENS, nn.rms_norm_grad)
def rms_norm_grad(xp):
    def f(dy, x, gamma):
        inv_rms = 1 / xp.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)
        normalized, scaled = x * inv_rms, dy * gamma
        slope = (scaled * normalized).mean(-1, keepdims=True)
        return inv_rms * (scaled - normalized * slope), (dy * normalized).sum(0)

    return f


def _images_and_channels(images, vectors):
    return lambda random, *shape: [
        *normals(images)(random, *shape),
        *(random.uniform(1, 2, shape[1]) for _ in range(vectors)),
    ]


@training(
    _images_and_channels(2, 1),
    IMAGES,
    lambda dy, x, gamma: nn.group_norm_grad(dy, x, GROUPS, gamma),
)
def group_norm_grad(xp):
    def f(dy, x, gamma):
        groups = len(x), GROUPS, -1
        normalized, inv_std = _normalized(xp, x.reshape(groups), -1)
        scaled = (dy * gamma[:, None, None]).reshape(groups)
        dx = _norm_gradient(scaled, normalized, inv_std, -1).reshape(x.shape)
        return dx, (dy * normalized.reshape(x.shape)).sum((0, 2, 3)), dy.sum((0, 2, 3))

    return f


@group_norm_grad.spelt("eager")
def _(dy, x, gamma):
    import torch

    sizes = *x.shape[:2], x.shape[2] * x.shape[3], GROUPS
    _, mean, inv_std = torch.native_group_norm(x, gamma, gamma, *sizes, EPSILON)
    backward = torch.ops.aten.native_group_norm_backward
    return lambda *_: backward(dy, x, mean, inv_std, gamma, *sizes, [True] * 3)


@training(
    _images_and_channels(1, 4),
    IMAGES,
    lambda *operands: nn.relu(nn.batch_norm(*operands, training=False)[0]),
    lambda torch, x, gamma, beta, *running: torch.relu_(
        torch.nn.functional.batch_norm(x, *running, gamma, beta)
    ),
)
def bn_inference_relu(xp):
    def f(x, gamma, beta, mean, var):
        scale = gamma / xp.sqrt(var + EPSILON)
        return xp.maximum(x * scale[:, None, None] + (beta - mean * scale)[:, None, None], 0)

    return f


def _our_loss(logits, labels):
    loss = nn.cross_entropy(logits, labels).mean()
    return loss, nn.cross_entropy_grad(np.float32(1) / len(logits), logits, labels)


@training(
    lambda random, rows, classes: [random.normal(rows, classes), random.integers(classes, rows)],
    {"256x1000": (256, 1000), "640x30522": (640, VOCABULARY)},
    _our_loss,
)
def cross_entropy_and_grad(xp):
    def f(logits, labels):
        shifted = logits - xp.amax(logits, -1, keepdims=True)
        logs = shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))
        is_label = xp.arange(logits.shape[1]) == labels[:, None]
        loss = -xp.where(is_label, logs, 0).sum(-1).mean()
        return loss, (xp.exp(logs) - 1.0 * is_label) / len(logits)

    return f


@cross_entropy_and_grad.spelt("eager")
def _(*_):
    import torch

    def f(logits, labels):
        logits = logits.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    return f


@training(
    rows_and_vectors(1, 1),
    TOKENS,
    lambda x, bias: nn.dropout(nn.bias_add(x, bias), RATE, 7),
    lambda torch, x, bias: torch.native_dropout(x + bias, RATE, True),
    summary=lambda sample: np.mean(sample == 0).round(1),
)
def bias_dropout(xp):
    def f(x, bias):
        if xp is np:
            mask = np.random.default_rng(0).random(x.shape) >= RATE
        else:
            from jax import random

            mask = random.bernoulli(random.key(7), 1 - RATE, x.shape)
        return xp.where(mask, (x + bias) / (1 - RATE), 0), mask

    return f


def _our_mask_grad(dy, mask):
    return (dx := nn.dropout_grad(dy, RATE, mask)), nn.bias_add_grad(dx)


@training(
    lambda random, *shape: [random.normal(*shape), random.uniform(0, 1, *shape) > RATE],
    TOKENS,
    _our_mask_grad,
)
def dropout_bias_grad(xp):
    return lambda dy, mask: (dx := dy * mask / (1 - RATE), dx.sum(0))


def _our_relu(dy, x):
    y, words = nn.relu_with_mask(x)
    return y, nn.relu_mask_grad(dy, nn.barrier(words))


@training(
    normals(2),
    IMAGES,
    _our_relu,
    lambda torch, dy, x: (y := x.relu(), torch.ops.aten.threshold_backward(dy, y, 0)),
)
def relu_and_grad(xp):
    """The peers keep no mask, and may fuse the two passes, which fusec is kept from."""
    return lambda dy, x: (xp.maximum(x, 0), xp.where(x > 0, dy, 0))


@training(
    normals(1),
    {"256x1000": (256, 1000), "128x30522": (128, VOCABULARY)},
    lambda x: nn.top_k(x, 5),
    lambda torch, x: tuple(x.topk(5)),
)
def top_5(xp):
    def f(x):
        if xp is np:
            return -np.sort(-x)[:, :5], np.argsort(-x, stable=True)[:, :5]
        from jax import lax

        return tuple(lax.top_k(x, 5))

    return f


@training(
    lambda random, rows, width: [random.normal(rows, width), random.integers(VOCABULARY, rows)],
    TOKENS,
    lambda dy, ids: nn.segment_sum(dy, ids, VOCABULARY),
    lambda torch, dy, ids: dy.new_zeros(VOCABULARY, dy.shape[1]).index_add_(0, ids, dy),
)
def embedding_grad(xp):
    def f(dy, ids):
        totals = xp.zeros((VOCABULARY, dy.shape[1]), dy.dtype)
        if xp is not np:
            return totals.at[ids].add(dy)
        np.add.at(totals, ids, dy)
        return totals

    return f


def _many(random, count, *shape):
    return normals(count)(random, *shape)


MANY = {"200x4x768": (200, 4, 768), "200x256x768": (200, 256, 768)}


@training(_many, MANY, lambda *arrays: nn.add_n(arrays))
def add_n(xp):
    return lambda first, *others: sum(others, first)


@training(_many, MANY, lambda *arrays: np.concatenate(arrays, 1))
def concat(xp):
    return lambda *arrays: xp.concatenate(arrays, 1)
