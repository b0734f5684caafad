"""Decides whether a matrix product, a convolution or attention is faster in fusec or in torch.

The rule is calibrated with benchmarks/torch_products.py. A tie goes to fusec, which can fuse.
"""

import math

import torch
from torch.fx import Node

from fusec._private.torch import has_bfloat16_instructions, has_float16_instructions
from fusec.dialects.nn.convolution import is_stencil
from fusec.frontends.torch.nodes import arguments_of, aten
from fusec.frontends.torch.values import example, value_of

MATMULS = {aten.mm.default, aten.addmm.default}
BATCHED = {aten.bmm.default, aten.baddbmm.default}
CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}
_ATTENTION_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION = {
    _ATTENTION_FORWARD,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}
PRODUCTS = MATMULS | BATCHED | CONVOLUTIONS | ATTENTION
MOST_KEYS = 512


def shape_of(node: Node) -> list[int]:
    return [*map(example, value_of(node).shape)]


def _factors(node: Node) -> list[Node]:
    first = node.target in (aten.addmm.default, aten.baddbmm.default)
    return arguments_of(node)[first : first + 2]


def multiplications(node: Node) -> int:
    """Returns the multiplications in a layer's matrix product or convolution, and else 0."""
    if node.target in MATMULS:
        a, b = map(shape_of, _factors(node))
        return math.prod(a) * b[-1]
    if node.target in CONVOLUTIONS:
        is_forward, operands = node.target is aten.convolution.default, arguments_of(node)
        y, weight = (node, operands[1]) if is_forward else (operands[0], operands[2])
        return math.prod(shape_of(y)) * math.prod(shape_of(weight)[1:])
    return 0


def _has_own_instructions(dtype: torch.dtype) -> bool:
    """Returns whether the CPU has instructions for a 16-bit type. fusec multiplies it as f32."""
    if dtype is torch.bfloat16:
        return has_bfloat16_instructions()
    return dtype is torch.float16 and has_float16_instructions()


def _slow_convolution(node: Node) -> str | None:
    is_forward, operands = node.target is aten.convolution.default, arguments_of(node)
    weight, _, stride, *_, groups = operands[1:] if is_forward else operands[2:-1]
    outputs, each, *window = shape_of(weight)
    is_depthwise = (outputs, each) == (groups, 1)
    if len(window) > 2 or (groups > 1 and not is_depthwise):
        return "torch is faster on volumes and groups"
    unrolls = is_stencil(shape_of(weight), groups)
    if not (is_forward or unrolls) and operands[-1][0] and max(stride) > 1 and max(window) > 1:
        return "torch is faster at the input's gradient across a stride"
    if not is_forward and unrolls and operands[-1][1]:
        return "torch is faster at the gradient of small depthwise filters"
    return None


def why_torch_is_faster(node: Node, products: str) -> str | None:
    if node.target not in PRODUCTS or products == "fusec":
        return None
    if products == "torch":
        return "the option 'products' says so"
    first = value_of(node.all_input_nodes[0])
    if not first.is_cpu:
        return "on a GPU, products go to torch's libraries"
    if _has_own_instructions(first.dtype):
        return f"torch uses this processor's instructions for {first.dtype}"
    if node.target in ATTENTION:
        keys = arguments_of(node)[1 if node.target is _ATTENTION_FORWARD else 2]
        return (
            "on long sequences torch is faster and needs less memory"
            if shape_of(keys)[-2] > MOST_KEYS
            else None
        )
    return _slow_convolution(node) if node.target in CONVOLUTIONS else None
