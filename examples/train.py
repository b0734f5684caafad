"""Trains a small network in float16 under dynamic loss scaling. A whole step is one jitted call.

python examples/train.py
"""

import numpy as np

import fusec
from fusec import nn

FEATURES, HIDDEN, CLASSES, BATCH = 32, 64, 10, 128
DROPOUT, RATE, CLIP = 0.1, 0.01, 1.0


def initial_weights():
    generator = np.random.default_rng(0)
    first = generator.standard_normal((FEATURES, HIDDEN), np.float32) / FEATURES**0.5
    second = generator.standard_normal((HIDDEN, CLASSES), np.float32) / HIDDEN**0.5
    gamma, beta = np.ones(HIDDEN, np.float32), np.zeros(HIDDEN, np.float32)
    return [first, gamma, beta, second, np.zeros(CLASSES, np.float32)]


def batches(count):
    """Noisy points around a centre for each class."""
    generator = np.random.default_rng(1)
    centres = generator.standard_normal((CLASSES, FEATURES)) / 2
    for _ in range(count):
        labels = generator.integers(CLASSES, size=BATCH)
        yield (centres[labels] + generator.standard_normal((BATCH, FEATURES))).astype("f2"), labels


class Trainer:
    def __init__(self):
        self.weights = initial_weights()
        self.moments = [[np.zeros_like(weight) for weight in self.weights] for _ in range(2)]
        self.steps, self.good_steps = np.zeros((), np.int64), np.zeros((), np.int64)
        self.scale = np.array(2.0**20, np.float32)  # Too large, so the first steps overflow.

    def loss_and_gradients(self, x, labels, seed):
        first, gamma, beta, second, bias = (weight.astype(np.float16) for weight in self.weights)
        projected = x @ first
        active, signs = nn.relu_with_mask(nn.layer_norm(projected, gamma, beta))
        hidden, _ = nn.dropout(active, DROPOUT, seed)
        logits = nn.bias_add(hidden @ second, bias)

        dlogits = nn.cross_entropy_grad(self.scale / len(x), logits, labels)
        dactive = nn.dropout_grad(dlogits @ second.T, DROPOUT, seed)
        dprojected, *dnorm = nn.layer_norm_grad(nn.relu_mask_grad(dactive, signs), projected, gamma)
        gradients = [x.T @ dprojected, *dnorm, hidden.T @ dlogits, nn.bias_add_grad(dlogits)]
        return nn.cross_entropy(logits, labels).mean(dtype=np.float32), gradients

    @fusec.jit
    def step(self, x, labels, seed):
        loss, gradients = self.loss_and_gradients(x, labels, seed)
        norm = nn.global_norm(gradients) / self.scale
        overflowed = ~np.isfinite(norm)
        self.steps += ~overflowed
        options = {"gradient_scale": nn.clip_factor(norm, CLIP) / self.scale, "skip": overflowed}
        nn.adamw_step(self.weights, gradients, *self.moments, self.steps, RATE, **options)
        nn.update_loss_scale(self.scale, self.good_steps, overflowed, interval=25)
        return loss, overflowed


if __name__ == "__main__":
    trainer = Trainer()
    for number, batch in enumerate(batches(100)):
        loss, overflowed = trainer.step(*batch, seed=number)
        if overflowed or number % 10 == 0:
            note = "overflowed" if overflowed else ""
            print(f"step {number:3}  loss {loss:.3f}  scale {trainer.scale:8.0f}  {note}")
