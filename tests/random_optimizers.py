"""Draws random optimiser steps over lists of tensors, and checks each of a few steps.

The reference is each method's published formula, on `Ball`s, which bound the rounding errors. Every
step starts from the state that fusec's last one left, so the bound never covers more than one.
"""

import random
import warnings
from contextlib import nullcontext

import ml_dtypes
import numpy as np
from drawing import UNCUT, Drawing, assert_identical, described
from error_bounds import Ball
from guard_pages import guarded, guarded_buffers

import fusec
from fusec import nn

SIZES = [0, 1, 1, 2, 3, 3, 5, 8, 16, 17, 31, 64, 67, 131, 257, 1031, 4099, 20011]
RANKS = [0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 4]
MOST_ELEMENTS = 25_000
F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
PRECISIONS = [(F32, F32, F32)] * 4 + [(F32, F16, F32), (F32, BF16, F32)] * 2
PRECISIONS += [(F64, F64, F64), (F64, F32, F32), (F32, F64, F32), (F32, F32, BF16)]
PRECISIONS += [(F16, F16, F32), (F16, F16, F16), (BF16, BF16, F32), (BF16, BF16, BF16)]
"""The types of a weight, its gradient and its state."""
COEFFICIENTS = {
    "rate": [1e-3, 0.1, 1.0, 0.0],
    "momentum": [0.9, 0.5, 0.0],
    "beta1": [0.9, 0.5, 0.0],
    "beta2": [0.999, 0.95, 0.0],
    "eps": [1e-8, 1e-5, 0.25],
    "trust": [1e-3, 0.5],
    "decay": [0.01, 0.3, 0.0],
    "limit": [0.01, 1.0, 1e6],
}
SKIPS = {
    "never": "None",
    "given": "c['skip']",
    "norm": "~np.isfinite(norm)",
    "status": "nn.add_n([nn.float_status(g) for g in gradients])[0] > 0",
}
INTERVAL = 2


def working(x):
    return F64 if x.dtype == F64 else F32


def norm_of(balls):
    first, *others = ((x * x).sum() for x in balls)
    return sum(others, first).sqrt()


class Training(Drawing):
    def __init__(self, seed, cuts=UNCUT, most_elements=MOST_ELEMENTS):
        super().__init__(seed, cuts)
        self.method = self.pick(["momentum", "lars", "adam", "adamw", "lamb"])
        self.is_adaptive = self.method not in ("momentum", "lars")
        self.nesterov, self.decays, self.counts = (self.chance(0.5) for _ in range(3))
        self.scaling = self.pick(["none", "none", "static", "dynamic"])
        self.clipping = self.pick(["none", "none", "factor", "gradients"])
        self.skip = self.pick([*SKIPS][self.scaling == "dynamic" :])
        self.has_copies, self.is_flat = self.chance(0.2), self.chance(0.15) and not cuts.is_dense
        self.first_step = self.pick([1, 1, 2, 1000])
        self.first_scale = self.pick([3.0, 1024.0, 32768.0]) if self.scaling != "none" else 1.0
        forms = [float, float, F32, np.array, lambda x: np.array(x, F32)]
        self.forms = {name: self.pick(forms) for name in COEFFICIENTS}
        usual, is_mixed = self.pick(PRECISIONS), self.chance(0.2)
        self.tensors = []
        for is_taken in self.steps(self.pick([1, 1, 2, 2, 3, 3, 4, 6])):
            shape = self.shape(SIZES, RANKS, most_elements)
            dtypes = self.pick(PRECISIONS) if is_mixed else usual
            repeats = self.pick([1] * 8 + [2, 5]) if np.prod(shape) < 5000 else 1
            grows = self.pick([0, 1]) * bool(shape)
            for more in range(repeats * is_taken):
                longer = (shape[0] + more, *shape[1:]) if grows else shape
                self.tensors.append((longer, dtypes, self.random.getrandbits(30)))

    @property
    def source(self):
        scale = {"none": "1.0", "static": "c['scale']", "dynamic": "scale"}[self.scaling]
        lines = ["norm = None"]
        if self.skip == "norm" or self.clipping == "factor":
            lines = [f"norm = nn.global_norm(gradients) / {scale}"]
        lines.append(f"skip = {SKIPS[self.skip]}")
        factor = "None" if self.scaling == "none" else f"1 / {scale}"
        if self.clipping == "factor":
            factor = f"nn.clip_factor(norm, c['limit']) / {scale}"
        elif self.clipping == "gradients":
            lines.append("gradients, _ = nn.clip_by_global_norm(gradients, c['limit'])")
        if self.counts:
            lines.append("count += " + ("1" if self.skip == "never" else "np.logical_not(skip)"))
        given = f"*state, c['rate'], c['momentum'], nesterov={self.nesterov}"
        if self.is_adaptive:
            step = "count" if self.counts else "c['step']"
            given = f"*state, {step}, c['rate'], (c['beta1'], c['beta2']), c['eps']"
        given += ", trust=c['trust'], eps=c['eps']" * (self.method == "lars")
        given += ", weight_decay=c['decay']" * self.decays
        given += f", gradient_scale={factor}, skip=skip"
        lines.append(f"nn.{self.method}_step(weights, gradients, {given})")
        if self.scaling == "dynamic":
            lines.append(f"nn.update_loss_scale(scale, streak, skip, 2.0, {INTERVAL})")
        lines += ["for copy, weight in zip(copies, weights): copy[...] = weight", "return norm"]
        head = "def f(weights, gradients, state, copies, count, scale, streak, c):"
        return "\n    ".join([head, *lines])

    def function(self):
        scope = {"np": np, "nn": nn}
        exec(compile(self.source, f"<optimizer {self.seed}>", "exec"), scope)
        return scope["f"]

    def _list(self, role, dtype_of, step=0, scale=1.0):
        """Returns an array for each tensor. Some are all zeros, which trust ratios treat apart."""
        arrays = []
        for shape, dtypes, number in self.tensors:
            rng = np.random.default_rng([number, role, step])
            x = rng.standard_normal(shape) * rng.choice([1, 1, 1, 1e-3, 1e-3, 0]) * scale
            x = np.asarray(x * x if role == 3 else x).astype(dtype_of(dtypes))
            if role == 1 and x.size and rng.random() < 0.15 / len(self.tensors):
                x.flat[rng.integers(x.size)] = rng.choice([np.inf, -np.inf, np.nan])
            arrays.append(self.laid_out(x, number + role * (number % 3 == 0)))
        if self.is_flat and len({x.dtype for x in arrays}) == 1:
            flat = np.concatenate([x.ravel() for x in arrays])
            pieces = np.split(flat, np.cumsum([x.size for x in arrays]))
            return [piece.reshape(x.shape) for piece, x in zip(pieces, arrays, strict=False)]
        return arrays

    def initial(self):
        roles = range(2, 3 + self.is_adaptive)
        return {
            "weights": self._list(0, lambda dtypes: dtypes[0]),
            "state": [self._list(role, lambda dtypes: dtypes[2]) for role in roles],
            "copies": self._list(4, lambda _: F16) * self.has_copies,
            "count": np.array(self.first_step - 1),
            "scale": np.array(self.first_scale, F32),
            "streak": np.array(0, np.int32),
        }

    def inputs(self, step, scale):
        drawn = random.Random(f"{self.seed} coefficients {step}")
        c = {name: self.forms[name](drawn.choice(each)) for name, each in COEFFICIENTS.items()}
        c |= {"step": self.first_step + step, "scale": scale, "skip": np.bool(drawn.random() < 0.3)}
        return {"gradients": self._list(1, lambda dtypes: dtypes[1], step, scale), "c": c}

    def _updated(self, weight, gradient, state, step, c):
        """Returns the new weight and state, for a gradient that has been scaled and clipped."""
        dtype = working(weight)
        w, *state = (Ball.of(x, dtype) for x in (weight, *state))
        decay = c["decay"] if self.decays else 0.01 * (self.method in ("adamw", "lamb"))
        decayed = (
            gradient + w * decay if decay or self.decays or self.method == "lars" else gradient
        )
        if self.method == "lars":
            size, slope = norm_of([w]), norm_of([gradient])
            if size.middle != 0 and slope.middle != 0:
                decayed *= size * c["trust"] / (slope + size * decay + c["eps"])
        if not self.is_adaptive:
            velocity = state[0] * c["momentum"] + decayed
            direction = decayed + velocity * c["momentum"] if self.nesterov else velocity
            return w - direction * c["rate"], velocity
        g = decayed if self.method == "adam" else gradient
        beta1, beta2 = Ball.of(c["beta1"], F64), Ball.of(c["beta2"], F64)
        m = state[0] * beta1.to(dtype) + g * (1 - beta1).to(dtype)
        v = state[1] * beta2.to(dtype) + g * g * (1 - beta2).to(dtype)
        unbiased = m / (1 - beta1**step).to(dtype), v / (1 - beta2**step).to(dtype)
        direction = unbiased[0] / (unbiased[1].sqrt() + c["eps"])
        if self.method != "adam":
            direction += w * decay
        if self.method == "lamb":
            size, length = norm_of([w]), norm_of([direction])
            if size.middle != 0 and length.middle != 0:
                direction *= size / length
        return w - direction * c["rate"], m, v

    def expected(self, weights, gradients, state, copies, count, scale, streak, c):
        """Returns the norm, the counters, and each weight with its state unless the step skips."""
        wide = F64 if any(g.dtype == F64 for g in gradients) else F32
        length = norm_of([Ball.of(g, wide) for g in gradients])
        is_finite = all(np.isfinite(g).all() for g in gradients)
        skips = c["skip"] if self.skip == "given" else self.skip != "never" and not is_finite
        norm, count = length / c["scale"], int(count) + (self.counts and not skips)
        scale, streak = float(scale), int(streak)
        if self.scaling == "dynamic":
            streak = 0 if skips else streak + 1
            scale *= 0.5 if skips else 2 if streak == INTERVAL else 1
        counters = count, scale, streak % INTERVAL
        if skips:
            return norm, counters, None

        def clip_factor(norm):
            ratio = c["limit"] / norm
            is_one = ratio.middle - ratio.radius > 1 or norm.middle == 0
            return (
                Ball.of(1, wide)
                if is_one
                else Ball(np.minimum(ratio.middle, 1), ratio.radius, wide)
            )

        factor = Ball.of(1, F32 if self.scaling == "dynamic" else F64) / c["scale"]
        if self.clipping == "factor":
            factor = clip_factor(norm) / c["scale"]
        updated = []
        for weight, given, *own in zip(weights, gradients, *state, strict=True):
            gradient = Ball.of(given, working(given))
            if self.clipping == "gradients":
                gradient = (gradient * clip_factor(length).to(working(given))).to(given.dtype.type)
                # A trust ratio asks whether the rounded gradients are all zero.
                rounded = gradient.middle.astype(F64).astype(given.dtype)
                gradient.middle = np.where(rounded == 0, 0, gradient.middle)
            gradient = gradient.to(working(weight)) * factor.to(working(weight))
            balls = self._updated(weight, gradient, own, count if self.counts else c["step"], c)
            updated.append([x.to(y.dtype.type) for x, y in zip(balls, (weight, *own), strict=True)])
        return norm, counters, updated


def mapped(function, value):
    """Applies the function to each array in nested lists and dicts."""
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, list):
        return [mapped(function, each) for each in value]
    return function(value) if isinstance(value, np.ndarray) else value


def compare(after, result, before, expected):
    norm, counters, updated = expected
    if result is not None:
        norm.assert_holds(result, "norm")
    assert (after["count"], after["scale"], after["streak"]) == counters
    for number, arrays in enumerate(zip(after["weights"], *after["state"], strict=True)):
        assert_identical(after["gradients"][number], before["gradients"][number])
        for role, x in enumerate(arrays):
            if updated is None:
                assert_identical(x, [before["weights"], *before["state"]][role][number])
            else:
                updated[number][role].assert_holds(x, f"tensor {number}, array {role}: ")
    for copy, weight in zip(after["copies"], after["weights"], strict=False):
        assert_identical(copy, weight.astype(F16))


def check(seed, policy=None, target="cpu", most_elements=MOST_ELEMENTS, cuts=UNCUT):
    """Takes a step unjitted and as a user would, and then one against guard pages at each end."""
    training = Training(seed, cuts, most_elements)
    if not training.tensors:
        return
    function, policy = training.function(), policy or training.policy
    jitted = fusec.jit(function, policy=policy, target=target)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        ours = training.initial()
        for step, at_end in enumerate([None, True, False] if target == "cpu" else [None, None]):
            ours |= training.inputs(step, float(ours["scale"]))
            if at_end is not None:
                ours = mapped(lambda x: guarded(x, at_end), ours)  # noqa: B023
            before = mapped(np.copy, ours)
            layouts = mapped(lambda x: (x.dtype.name, x.shape, x.strides), ours | {"c": None})
            heading = f"seed {seed}, policy {policy}, step {step}, {ours['c']}, {layouts}"
            with described(f"{heading}\n{training.source}"):
                expected = training.expected(**before)
                if step == 0:
                    plain = mapped(np.copy, ours)
                    compare(plain, function(**plain), before, expected)
                with nullcontext() if at_end is None else guarded_buffers(jitted, at_end):
                    compare(ours, jitted(**ours), before, expected)
