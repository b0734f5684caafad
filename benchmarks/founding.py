"""The three named fusions. fusec runs them from IR, and again spelt in plain NumPy."""

from functools import partial
from pathlib import Path

import numpy as np
from workload import normals, workload

EXAMPLES = Path(__file__).parent.parent / "examples"
EPSILON, MOMENTUM = 1e-5, 0.1
# The outputs of ResNet-50's four stages, as (channels, height and width).
STAGES = [(256, 56), (512, 28), (1024, 14), (2048, 7)]
CHANNEL_AXIS = {"nchw": 1, "nhwc": 3}


def _sizes(layout):
    shapes = [
        (n, c, s, s) if layout == "nchw" else (n, s, s, c) for n in (1, 32) for c, s in STAGES
    ]
    return {"x".join(map(str, shape)): shape for shape in shapes}


def _geometry(axis):
    """Returns the axes to reduce, and the shape that lines a vector up with the channels."""
    return tuple(a for a in range(4) if a != axis), (-1,) + (1,) * (3 - axis)


def _forward_inputs(axis, random, *shape):
    vectors = normals(3)(random, shape[axis])
    return [*normals(2)(random, *shape), *vectors, random.uniform(1, 2, shape[axis])]


def _forward(axis, xp):
    axes, line = _geometry(axis)

    def forward(x, z, gamma, beta, running_mean, running_var):
        count = x.shape[axes[0]] * x.shape[axes[1]] * x.shape[axes[2]]
        mean, var = x.mean(axes), x.var(axes)
        inv_std = 1 / xp.sqrt(var + EPSILON)
        y = (x - mean.reshape(line)) * (gamma * inv_std).reshape(line) + beta.reshape(line)
        new_mean = (1 - MOMENTUM) * running_mean + MOMENTUM * mean
        new_var = (1 - MOMENTUM) * running_var + MOMENTUM * count / (count - 1) * var
        return xp.maximum(y + z, 0), mean, inv_std, new_mean, new_var

    return forward


def _backward_inputs(axis, random, *shape):
    dy, y, x = normals(3)(random, *shape)
    vectors = normals(2)(random, shape[axis])
    return [dy, np.maximum(y, 0), x, *vectors, random.uniform(1, 2, shape[axis])]


def _backward(axis, xp):
    axes, line = _geometry(axis)

    def backward(dy, y, x, gamma, mean, inv_std):
        count = x.shape[axes[0]] * x.shape[axes[1]] * x.shape[axes[2]]
        dz = xp.where(y > 0, dy, 0)
        normalized = (x - mean.reshape(line)) * inv_std.reshape(line)
        dbeta, dgamma = dz.sum(axes), (dz * normalized).sum(axes)
        inner = dz - (dbeta / count).reshape(line) - normalized * (dgamma / count).reshape(line)
        return (gamma * inv_std).reshape(line) * inner, dgamma, dbeta, dz

    return backward


def _channels_first(axis):
    """Returns views to and from torch's order of axes, in which NHWC is channels-last."""
    if axis == 1:
        return (lambda x: x), (lambda x: x)
    return (lambda x: x.permute(0, 3, 1, 2)), (lambda x: x.permute(0, 2, 3, 1))


def _torch_forward(axis, *_):
    import torch

    to_torch, back = _channels_first(axis)

    def forward(x, z, gamma, beta, running_mean, running_var):
        running = running_mean.clone(), running_var.clone()
        y, mean, inv_std = torch.native_batch_norm(
            to_torch(x), gamma, beta, *running, True, MOMENTUM, EPSILON
        )
        return back(y).add_(z).relu_(), mean, inv_std, *running

    return forward


def _torch_backward(axis, *_):
    import torch

    to_torch, back = _channels_first(axis)

    def backward(dy, y, x, gamma, mean, inv_std):
        dz = torch.ops.aten.threshold_backward(dy, y, 0)
        dx, dgamma, dbeta = torch.ops.aten.native_batch_norm_backward(
            to_torch(dz), to_torch(x), gamma, None, None, mean, inv_std, True, EPSILON, [True] * 3
        )
        return back(dx), dgamma, dbeta, dz

    return backward


def _text(axis, text, x):
    image = f"tensor<?x{'x'.join(map(str, x.shape[1:]))}xf32, #graph.dims<N>>"
    return f"!t = {image}\n!c = tensor<{x.shape[axis]}xf32>\n{text.replace('AXIS', str(axis))}"


FORWARD = """
func.func @main(%x: !t, %z: !t, %gamma: !c, %beta: !c, %m: !c, %v: !c) -> (!t, !c, !c, !c, !c) {
  %y, %mean, %inv_std, %new_m, %new_v = nn.batch_norm %x, %gamma, %beta, %m, %v {axis = AXIS}
  %sum = graph.add %y, %z
  %out = nn.relu %sum
  func.return %out, %mean, %inv_std, %new_m, %new_v : !t, !c, !c, !c, !c
}"""
BACKWARD = """
func.func @main(%dy: !t, %y: !t, %x: !t, %gamma: !c, %mean: !c, %r: !c) -> (!t, !c, !c, !t) {
  %dz = nn.relu_grad %dy, %y
  %dx, %dgamma, %dbeta = nn.batch_norm_grad %dz, %x, %gamma, %mean, %r {axis = AXIS}
  func.return %dx, %dgamma, %dbeta, %dz : !t, !c, !c, !t
}"""

for layout, axis in CHANNEL_AXIS.items():
    for name, inputs, formula, in_torch, text in (
        ("bn_add_relu", _forward_inputs, _forward, _torch_forward, FORWARD),
        ("bn_add_relu_grad", _backward_inputs, _backward, _torch_backward, BACKWARD),
    ):
        register = workload(
            "founding", partial(inputs, axis), name=f"{name}_{layout}", **_sizes(layout)
        )
        made = register(partial(formula, axis))
        made.spellings["torch"] = partial(in_torch, axis)
        made.spellings["fusec"] = lambda x, *_, axis=axis, text=text: _text(axis, text, x)


@workload(
    "founding",
    lambda random, longest: [random.normal(longest * (n + 1) // 32 + n) for n in range(32)],
    small=(4_000,),
    cache=(400_000,),
    memory=(4_000_000,),
)
def overflow_check(xp):
    return lambda *tensors: (
        xp.stack([~xp.isfinite(x).all() for x in tensors]).sum().reshape(1) * 1.0
    )


@workload("founding", normals(1), small=(256,), cache=(1_000_003,), memory=(25_000_009,))
def fill_mul(xp):
    return lambda x: x * xp.full_like(x, 3)


overflow_check.spellings["fusec"] = lambda *_: EXAMPLES / "float_status_addn.mlir"
fill_mul.spellings["fusec"] = lambda *_: EXAMPLES / "fill_mul_scale.mlir"
