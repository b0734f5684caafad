"""Stores the tensors around convolutions in the order that `transforms/layouts.py` chooses.

Inside a part, the passes apply that choice. This applies it to what no pass can see: the tensors
that are saved for the backward pass, and those that torch's own kernels read.

Any op that could tell, and the caller, gets a copy with the strides that torch traced. Inside a
fused part such a copy costs nothing.
"""

import torch
from torch.fx import Graph, Node

from fusec.dialects.target import Target
from fusec.dialects.tensors import Spec
from fusec.frontends.torch.nodes import (
    CONVOLUTIONS,
    Convolution,
    add_before,
    aten,
    convolution_of,
    is_item,
    is_mutation,
    propagate_fake_value,
)
from fusec.frontends.torch.values import (
    DTYPES,
    Unsupported,
    is_tensor,
    memory_order,
    shape_of,
    strides_of,
    tensors_of,
    value_of,
)
from fusec.transforms.layouts import order_around_convolution

_INDIFFERENT = {
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
    *(aten.native_batch_norm_backward, aten.convolution, aten.convolution_backward),
    *(aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward),
    *(aten.avg_pool2d, aten.avg_pool2d_backward, aten._adaptive_avg_pool2d),
    *(aten.cat, aten.constant_pad_nd, aten.mean, aten.sum, aten._to_copy, aten.where),
    *(aten.hardtanh, aten.threshold_backward, aten.native_dropout, aten.native_dropout_backward),
}


def _takes_any_strides(node: Node) -> bool:
    if any(x.ndim > 4 for x in tensors_of(node)) and node.target not in CONVOLUTIONS:
        return False  # Its strides would follow an image's, and only images get theirs back.
    if is_item(node) or getattr(node.target, "overloadpacket", None) in _INDIFFERENT:
        return True
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not is_mutation(node)


def _is_plain(node: Node) -> bool:
    """Returns whether a copy can restore its results' strides."""
    try:
        return all(strides_of(each) is not None for each in tensors_of(node))
    except Unsupported:
        return False


def _in_order(reader: Node, x: Node, order: tuple[int, ...]) -> Node:
    if order == tuple(range(len(order))):
        return add_before(reader, aten.clone.default, x, memory_format=torch.contiguous_format)
    transposed = _in_order(reader, add_before(reader, aten.permute.default, x, order), (0, 1, 2, 3))
    return add_before(reader, aten.permute.default, transposed, [*map(order.index, range(4))])


def _can_be_reordered(convolution: Convolution) -> bool:
    """Returns whether torch's own kernel for the op has a form for another order."""
    weight = value_of(convolution.weight)
    return weight.ndim == 4 and weight.is_cpu and weight.dtype in (torch.float32, torch.bfloat16)


def _chosen_order(convolution: Convolution, target: Target) -> tuple[int, ...] | None:
    weight = value_of(convolution.weight)
    spec = Spec(shape_of(weight), DTYPES[weight.dtype])
    return order_around_convolution(spec, convolution.groups, target)


def apply_layouts(graph: Graph, target: Target) -> None:
    """Gives all the convolutions one order, since changing it between two costs a transpose."""
    convolutions = {
        node: each
        for node in graph.nodes
        if (each := convolution_of(node)) and _can_be_reordered(each)
    }
    orders = (_chosen_order(each, target) for each in convolutions.values())
    if (chosen := next(filter(None, orders), None)) is None:
        return
    traced: dict[Node, tuple[int, ...]] = {}
    """The order that each image had, if it may have another now."""
    changed: set[Node] = set()
    copies: dict[tuple[Node, tuple[int, ...], object], Node] = {}

    def give(reader: Node, x: Node, order: tuple[int, ...]) -> None:
        # The passes do not share copies, since one from the backward pass comes too late.
        # An output does share its readers', as a returned view of it must stay one.
        key = x, order, (x if reader.op == "output" else reader).meta.get("partitioner_tag")
        if key not in copies:
            copies[key] = _in_order(reader, x, order)
        reader.replace_input_with(x, copies[key])

    for node in list(graph.nodes):
        is_changed = not changed.isdisjoint(node.all_input_nodes)
        if not (is_changed or node.target in CONVOLUTIONS):
            continue
        if not is_item(node) and not (_takes_any_strides(node) and _is_plain(node)):
            for x in [x for x in node.all_input_nodes if x in traced]:
                give(node, x, traced[x])
            continue
        if node in convolutions:
            for x in dict.fromkeys(convolutions[node].images):
                if memory_order(value_of(x)) != chosen:
                    give(node, x, chosen)
                    is_changed = True
        if is_changed and any(x.ndim == 4 for x in tensors_of(node)):
            if is_tensor(node):
                traced[node] = memory_order(value_of(node))
            propagate_fake_value(node)
            changed.add(node)
