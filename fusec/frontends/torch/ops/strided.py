"""Ops that name elements by their place in memory, where that only rearranges a dense tensor.

Autograd and the adaptive pools make such calls. The strides are those that torch traced.
"""

from typing import Any

import torch
from torch.fx import Node

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.tensors import dense_strides
from fusec.frontends.torch.nodes import arguments_of, is_view, map_nodes
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.values import index_of, memory_order, spec_of, strides_of, value_of


def _views_an_input(node: Node) -> bool:
    return node.op == "placeholder" or (is_view(node) and _views_an_input(node.all_input_nodes[0]))


def memory_of_operand(node: Node) -> object:
    """Returns what these ops' conversions depend on, beyond their arguments and their types."""
    x = value_of(base := node.all_input_nodes[0])
    return x.stride(), x.storage_offset(), _views_an_input(base)


def _orders(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the memory order of the op's first operand, and that of the view which it names."""
    base, *_, sizes, strides, offset = arguments_of(node)
    sizes, strides = map_nodes((sizes, strides), value_of)
    x = value_of(base)
    strides_of(x)  # It refuses a tensor with gaps, or with an offset.
    # Nothing guards an input's offset.
    require(offset is None or (offset == 0 and not _views_an_input(base)), "it gives an offset")
    with x.fake_mode:
        order = memory_order(view := torch.empty_strided(sizes, strides))
    spec = spec_of(view)
    steps = zip(spec.shape, strides, dense_strides(spec.shape, order), strict=True)
    is_dense = all(size == 1 or index_of(step) == dense for size, step, dense in steps)
    require(is_dense and spec.size == spec_of(x).size, "it does not take each element once")
    return memory_order(x), order


def _rearranged(site: Site, x: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    in_memory = x.transpose(old).reshape([site.spec.shape[axis] for axis in new])
    return in_memory.transpose([*map(new.index, range(len(new)))])


@converts("as_strided")
def as_strided(site: Site, x: Tensor, *_: Any) -> Tensor:
    return _rearranged(site, x, *_orders(site.node))


@converts("as_strided_scatter")
def as_strided_scatter(site: Site, x: Tensor, part: Tensor, *_: Any) -> Tensor:
    return _rearranged(site, part, *reversed(_orders(site.node)))
