"""Stores the images around convolutions in the order that `transforms/layouts.py` chooses.

Inside a part, the passes apply that choice. This applies it to what no pass can see: the tensors
that lie between parts or are saved for the backward pass, and those that torch's own kernels read.
A part stores a result with the strides of its node's fake value, so those are what changes.

Any op that could tell, and the caller, gets a copy with the strides that torch traced. Inside a
fused part such a copy costs nothing.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fusec.dialects.nn.windowed import channels_last
from fusec.dialects.tensors import Spec
from fusec.frontends.torch.nodes import (
    Convolution,
    add_before,
    aten,
    convolution_of,
    is_item,
    is_mutation,
    is_view,
    name_of,
    propagate_fake_value,
)
from fusec.frontends.torch.ops.norms import (
    group_norm_backward_of_any_strides,
    group_norm_of_any_strides,
)
from fusec.frontends.torch.ops.registry import CONVERTERS
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.updates import is_update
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

Order = tuple[int, ...]


def _packets(names: str) -> set[object]:
    return {getattr(aten, name) for name in names.split()}


_RESHAPES = _packets("view _unsafe_view")
_VIEWS = _RESHAPES | _packets("""
alias detach expand permute select slice split split_with_sizes squeeze t transpose unbind unsqueeze
""")
_ON_ROWS = _packets("""
addmm bmm mm native_layer_norm native_layer_norm_backward _softmax _softmax_backward_data
""")
"""The ops that take any strides, and whose results are best left row-major."""
_GROUP_NORMS = _packets("native_group_norm native_group_norm_backward")
_OTHERS = _packets("""
_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
native_batch_norm_backward convolution convolution_backward cat constant_pad_nd flip index_select
mean sum amax amin var var_mean linalg_vector_norm _log_softmax _log_softmax_backward_data _to_copy
where hardtanh threshold_backward native_dropout native_dropout_backward sym_size
""")
_ON_PIXELS = re.compile(r"aten\.(_?adaptive_)?(avg_pool|max_pool|\w+tion_pad|upsample_[a-z]+)\dd")
"""The names of the pools, pads and upsamplings, and of their gradients."""
_INDIFFERENT = _ON_ROWS | _GROUP_NORMS | _OTHERS
_FOR_ANY_STRIDES = {
    aten.view.default: aten.reshape.default,
    aten.native_group_norm.default: group_norm_of_any_strides,
    aten.native_group_norm_backward.default: group_norm_backward_of_any_strides,
}
"""What takes the place of an op that would refuse a chosen order, were torch to run it."""
_IS_REORDERED = "fusec_is_reordered"


def _packet(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_plain(node: Node) -> bool:
    """Returns whether a copy can restore its results' strides."""
    try:
        return all(strides_of(each) is not None for each in tensors_of(node))
    except Unsupported:
        return False


def _indifferent_ops(graph: Graph) -> set[Node]:
    """Returns the ops that take any strides. A view is one if all of its readers are."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_view(node):
            takes_any = (is_item(node) or _packet(node) in _VIEWS) and found.issuperset(node.users)
        else:
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            is_known = is_pointwise or is_item(node) or _packet(node) in _INDIFFERENT
            is_known = is_known or _ON_PIXELS.match(name_of(node)) is not None
            takes_any = is_known and not is_mutation(node) and _is_plain(node)
        if takes_any:
            found.add(node)
    return found


def _updates_an_input(node: Node) -> bool:
    while is_update(node) or is_view(node) or node.target is aten.copy.default:
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _in_order(reader: Node, x: Node, order: Order) -> Node:
    axes = tuple(range(len(order)))
    if order == axes:
        return add_before(reader, aten.clone.default, x, memory_format=torch.contiguous_format)
    transposed = _in_order(reader, add_before(reader, aten.permute.default, x, order), axes)
    return add_before(reader, aten.permute.default, transposed, [*map(order.index, axes)])


def _can_be_reordered(node: Node, convolution: Convolution, placer: Placer) -> bool:
    """Returns whether the op runs in fusec, or torch's kernel has a form for another order."""
    weight = value_of(convolution.weight)
    # torch's channels-last kernels for bf16 let a NaN spread beyond its windows.
    has_form = weight.ndim == 4 and weight.dtype is torch.float32
    is_known = weight.is_cpu and weight.dtype in DTYPES
    return is_known and (has_form or placer.why_torch_is_faster(node) is None)


def _prefers_channels_last(convolution: Convolution, placer: Placer) -> bool:
    weight = value_of(convolution.weight)
    spec = Spec(shape_of(weight), DTYPES[weight.dtype])
    return order_around_convolution(spec, convolution.groups, placer.costs.target) is not None


def _extent(x: torch.Tensor) -> tuple[int, ...]:
    """Returns an image's shape without its channels."""
    return shape_of(x)[:1] + shape_of(x)[2:]


def _order_before_reshape(x: torch.Tensor, image: torch.Tensor) -> Order | None:
    """Returns the order for x in which it can be viewed as a channels-last image, if it has one."""
    shape, (batch, channels, *_) = shape_of(x), shape_of(image)
    counts = [math.prod(shape[:axis]) for axis in range(x.ndim + 1)]
    if batch not in counts or batch * channels not in counts:
        return None
    first, end = counts.index(batch), counts.index(batch * channels)
    return *range(first), *range(end, x.ndim), *range(first, end)


def _stored_in(x: torch.Tensor, order: Order) -> torch.Tensor:
    with x.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _strides(node: Node) -> str:
    """Returns the results' strides as text. Comparing symbolic sizes as text adds no guard."""
    return str([x.stride() for x in tensors_of(node) if x.layout is torch.strided])


class _Reordering:
    """Walks a graph in order, and makes every image that follows from a convolution channels-last.

    An *image* is a tensor with the batch and the extent of one that a convolution reads or gives.
    """

    def __init__(self, graph: Graph, convolutions: dict[Node, Convolution]) -> None:
        self.convolutions, self.indifferent = convolutions, _indifferent_ops(graph)
        images = [x for each in convolutions.values() for x in each.images]
        images += [node for node in convolutions if is_tensor(node)]
        self.extents = {_extent(value_of(x)) for x in images}
        self.traced: dict[Node, Order] = {}
        """The order that each tensor had, if it may have another now."""
        self.changed: set[Node] = set()
        self.copies: dict[tuple[Node, Order, object], Node] = {}

    def _give(self, reader: Node, x: Node, order: Order) -> None:
        # The passes do not share copies, since one from the backward pass comes too late.
        # An output does share its readers', as a returned view of it must stay one.
        key = x, order, (x if reader.op == "output" else reader).meta.get("partitioner_tag")
        if key not in self.copies:
            self.copies[key] = _in_order(reader, x, order)
        reader.replace_input_with(x, self.copies[key])

    def _is_image(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.ndim > 2 and _extent(x) in self.extents

    def _order_for(self, x: Any, readers: Iterable[Node]) -> Order | None:
        if self._is_image(x):
            return channels_last(x.ndim)
        views = (value_of(each) for each in readers if _packet(each) in _RESHAPES)
        image = next(filter(self._is_image, views), None)
        return None if image is None else _order_before_reshape(x, image)

    def _choose_orders(self, node: Node) -> None:
        def chosen(x: Any) -> Any:
            order = self._order_for(x, node.users)
            return x if order is None or order == memory_order(x) else _stored_in(x, order)

        value = value_of(node)
        node.meta["val"] = chosen(value) if is_tensor(node) else tuple(map(chosen, value))

    def _keep_a_view(self, node: Node) -> None:
        """Gives a reshape an operand that it can view."""
        x = value_of(operand := node.all_input_nodes[0])
        with x.fake_mode:
            reshaped = x.reshape(value_of(node).shape)
        if reshaped.untyped_storage() is not x.untyped_storage():
            self._give(node, operand, tuple(range(x.ndim)))

    def visit(self, node: Node) -> None:
        changed = [x for x in node.all_input_nodes if x in self.changed]
        if not changed and node not in self.convolutions:
            return
        old = _strides(node), memory_order(value_of(node)) if is_tensor(node) else ()
        takes_any = node in self.indifferent or is_item(node)
        if not takes_any:
            for x in filter(is_tensor, changed):
                self._give(node, x, self.traced[x])
        elif not tensors_of(node):
            return
        else:
            for x in dict.fromkeys(each.images) if (each := self.convolutions.get(node)) else ():
                if memory_order(value_of(x)) != (order := channels_last(value_of(x).ndim)):
                    self._give(node, x, order)
            if _packet(node) in _RESHAPES:
                self._keep_a_view(node)
            node.meta[_IS_REORDERED] = True
            if _packet(node) not in _GROUP_NORMS:  # torch's rule would refuse the strides too.
                propagate_fake_value(node)
        if _is_free_to_choose(node):
            self._choose_orders(node)
        if not is_view(node) and all(x.ndim < 2 for x in tensors_of(node)):
            return  # A vector has only one order.
        # If torch runs an op, it may follow its operands where the fake value does not.
        if _strides(node) != old[0] or (takes_any and _packet(node) not in _ON_ROWS):
            self.changed.add(node)
            self.traced[node] = old[1]


def _is_free_to_choose(node: Node) -> bool:
    """Returns whether a part can store the node's results in any order."""
    is_computed = node.target in CONVERTERS and not is_view(node) and not is_mutation(node)
    is_aten = getattr(node.target, "namespace", None) == "aten"
    has_own_order = _packet(node) in _ON_ROWS or _updates_an_input(node)
    return is_computed and is_aten and not has_own_order and _is_plain(node)


def apply_layouts(graph: Graph, placer: Placer) -> None:
    """Gives all the convolutions one order, since changing it between two costs a transpose."""
    convolutions = {
        node: each
        for node in graph.nodes
        if (each := convolution_of(node)) and _can_be_reordered(node, each, placer)
    }
    if any(_prefers_channels_last(each, placer) for each in convolutions.values()):
        reordering = _Reordering(graph, convolutions)
        for node in list(graph.nodes):
            reordering.visit(node)


def accept_any_strides(graph: Graph) -> None:
    """Lets the ops that read a reordered tensor run in torch, whose strides may be any."""
    for node in graph.nodes:
        if node.meta.get(_IS_REORDERED):
            node.target = _FOR_ANY_STRIDES.get(node.target, node.target)
