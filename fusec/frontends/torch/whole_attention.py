"""Traces as one op the attention that torch would spell out, saving the scores.

torch's own CPU kernel takes no dropout, no mask that is learned, only four axes, and values as wide
as the keys. With dropout, this op's gradient draws the same mask from the same seed.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from xdsl.ir import Block

from fusec._private.aot_autograd import DispatchKey, FunctionalTensor
from fusec._private.torch import bits_of, forget_dispatch
from fusec.dialects.nn.attention import Attending, Attention, AttentionGrad
from fusec.dialects.tensors import tensor_type
from fusec.frontends.torch.values import DTYPES, spec_of
from fusec.transforms.reference import Evaluator

_WHOLE = torch.ops.aten.scaled_dot_product_attention.default
SEEDS = (1 << 63) - 1


def params_of(rate: float, causal: bool, scale: float | None) -> dict[str, Any]:
    return {"dropout": rate, "causal": causal, "scale": scale, "split": True}


def _evaluate(op_class: type[Attending], *operands: Tensor | None, **params: Any) -> list[Tensor]:
    """Runs the op in NumPy. That is for calls that fusec cannot take, which need the same mask."""
    tensors = [x for x in operands if x is not None]
    arguments = Block(arg_types=[tensor_type(spec_of(x)) for x in tensors]).args
    op = op_class.build(arguments, None, None, **params)
    arrays = (bits_of(x.resolve_neg()).view(DTYPES[x.dtype].numpy) for x in tensors)
    (evaluator := Evaluator(dict(zip(arguments, arrays, strict=True)), widens=False)).run([op])
    results = (evaluator.values[x].copy() for x in op.results)
    return [
        torch.tensor(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name)) for x in results
    ]


@torch.library.custom_op("fusec::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    y, shift, rest = _evaluate(Attention, q, k, v, mask, seed, **params_of(rate, causal, scale))
    return y, shift, rest


def _backward_op(name: str, count: int) -> Any:
    """Defines an op that gives the gradients of q, k and v, and with a count of 4 the mask's."""

    def like_inputs(dy: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, inputs[:count]))

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        params = params_of(*arguments[-3:]) | {"saved": True, "learned_mask": count == 4}
        slopes = _evaluate(AttentionGrad, *arguments[:-3], **params)
        return tuple(x.copy_(dx) for x, dx in zip(like_inputs(*arguments), slopes, strict=True))

    schema = (
        "(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, Tensor y,"
        " Tensor shift, Tensor rest, float rate, bool causal, float? scale)"
        f" -> ({', '.join(['Tensor'] * count)})"
    )
    op = torch.library.custom_op(f"fusec::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(like_inputs)
    return getattr(torch.ops.fusec, name).default


BACKWARD = _backward_op("attention_backward", 3)
BACKWARD_WITH_MASK = _backward_op("attention_backward_with_mask", 4)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[5:]


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    op = BACKWARD_WITH_MASK if ctx.needs_input_grad[3] else BACKWARD
    slopes = op(dy, *ctx.saved_tensors, *ctx.options)
    return *slopes, *[None] * (len(ctx.needs_input_grad) - len(slopes))


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows, wide = q.shape[:-1], torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(*rows, v.shape[-1]), *(q.new_empty(rows, dtype=wide) for _ in range(2))


attention.register_fake(_fake)
attention.register_autograd(_backward, setup_context=_save)
FORWARD = torch.ops.fusec.attention.default


def _suits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Returns whether the tensors are plain, and q has every axis of the result."""
    tensors = [x for x in (q, k, v, mask) if x is not None]
    if not all(type(x) is FunctionalTensor and x.is_cpu for x in tensors):
        return False
    is_float = q.dtype is k.dtype is v.dtype and q.is_floating_point() and q.dtype in DTYPES
    if not is_float:
        return False
    pairs = [(q.shape[:-3], x.shape[:-3]) for x in (k, v)]
    return q.ndim == k.ndim == v.ndim and all(
        statically_known_true(fact)
        for fact in (
            *(x.numel() > 0 for x in tensors),
            *(a == b for pair in pairs for a, b in zip(*pair, strict=True)),
            *(q.shape[-3] >= x.shape[-3] for x in (k, v) if q.ndim > 2),
        )
    )


def _misfits(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool = False, **_: Any) -> bool:
    """Returns whether torch's kernel certainly does not take these shapes."""
    if q.ndim != 4 or statically_known_true(q.shape[-1] != v.shape[-1]):
        return True
    return not enable_gqa and statically_known_true(q.shape[1] != k.shape[1])


def _traced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    rate: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Any:
    is_given = isinstance(rate, int | float) and 0 <= rate < 1
    is_spelt_out = rate or (mask is not None and mask.requires_grad)
    if not (is_given and _suits(q, k, v, mask) and (is_spelt_out or _misfits(q, k, v, **options))):
        return _WHOLE.decompose(q, k, v, mask, rate, causal, **options)
    if mask is not None and mask.dtype is torch.bool:  # As in eager, a hidden NaN then spreads.
        mask = torch.where(mask, 0.0, q.new_full((), -math.inf))
    seed = torch.randint(SEEDS, (), device=q.device) if rate else None
    return attention(q, k, v, mask, seed, float(rate), causal, options.get("scale"))[0]


@contextmanager
def attention_kept_whole() -> Iterator[None]:
    """Has tracing use these ops."""
    try:
        with patch.dict(_WHOLE.py_kernels, {DispatchKey.AutogradCPU: _traced}):
            forget_dispatch(_WHOLE)
            yield
    finally:
        forget_dispatch(_WHOLE)
