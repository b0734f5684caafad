"""Decides which ops are faster in torch than in fusec, and which are worth a part of their own.

A tie goes to fusec, which can fuse. benchmarks/torch_products.py times both sides.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch.fx import Node

from fusec._private.torch import has_matrix_unit
from fusec.costs import NEGLIGIBLE, CostModel, power_of_two
from fusec.dialects.target import MEMORY
from fusec.frontends.torch.nodes import (
    ATTENTION,
    CONVOLUTIONS,
    arguments_of,
    aten,
    convolution_of,
)
from fusec.frontends.torch.updates import is_scatter
from fusec.frontends.torch.values import shape_of, value_of

MATMULS = {aten.mm.default, aten.addmm.default}
PRODUCTS = {*MATMULS, aten.bmm.default, aten.baddbmm.default, *CONVOLUTIONS, *ATTENTION}
SORTS = {aten.sort.default, aten.sort.stable, aten.topk.default}
HANDOVER_CYCLES = 20_000
"""The time that Python takes to leave a part, start one of torch's ops and call the next part."""
TILE_ROWS = 16
"""The rows in a tile of a matrix unit. A product with fewer is bound by reading its weights."""


def _shape(node: Node) -> tuple[int, ...]:
    return shape_of(value_of(node))


def _multiplications(node: Node) -> int:
    """Returns the multiplications in a layer's matrix product or convolution, and else 0."""
    if node.target in MATMULS:
        second = arguments_of(node)[2 if node.target is aten.addmm.default else 1]
        return math.prod(_shape(node)) * _shape(second)[0]
    if convolution := convolution_of(node):
        y = convolution.images[0] if any(convolution.gradients) else node
        return math.prod(_shape(y)) * math.prod(_shape(convolution.weight)[1:])
    return 0


def _fills_tiles(node: Node) -> bool:
    return node.target not in MATMULS or _shape(node)[0] >= TILE_ROWS


@dataclass(frozen=True)
class Placer:
    """Answers from the sizes of the call that is being compiled."""

    costs: CostModel
    """The model of the CPU, which runs Python whatever device the tensors are on."""
    products: str = "auto"
    """The user's option of that name."""

    @property
    def handover(self) -> float:
        return self.costs.cycles(HANDOVER_CYCLES)

    def is_large_product(self, node: Node) -> bool:
        """Returns whether a handover is negligible beside the op, though two threads share it."""
        least = self.costs.operations_in(2 * NEGLIGIBLE * self.handover)
        return _multiplications(node) >= power_of_two(least)

    def why_torch_is_faster(self, node: Node) -> str | None:
        if is_scatter(node) or node.target in SORTS:
            return None if value_of(node.all_input_nodes[0]).is_cpu else self._slow_on_a_gpu(node)
        if node.target not in PRODUCTS or self.products == "fusec":
            return None
        if self.products == "torch":
            return "the option 'products' says so"
        first = value_of(node.all_input_nodes[0])
        if not first.is_cpu:
            return "on a GPU, products go to torch's libraries"
        if has_matrix_unit(first.dtype) and self.is_large_product(node) and _fills_tiles(node):
            return f"torch multiplies {first.dtype} in this processor's matrix unit"
        return None

    def _slow_on_a_gpu(self, node: Node) -> str | None:
        """There, a sort takes a launch for each layer, and a scatter of floats has no atomics."""
        if node.target in SORTS:
            return "on a GPU, sorting goes to torch"
        given = node.args[1] if isinstance(node.args[1], list | tuple) else [node.args[2]]
        count = math.prod(np.broadcast_shapes(*(_shape(x) for x in given if isinstance(x, Node))))
        each = self.costs.transfer(2 * self.costs.target.line_bytes, MEMORY)
        is_few = count <= power_of_two(self.handover / each)
        return None if is_few else "on a GPU, torch updates this many positions in any order"
