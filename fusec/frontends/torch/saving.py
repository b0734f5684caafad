"""Keeps the backward pass from reading memory of the caller's that eager's would not read.

The partitioner saves whatever is cheapest: for `(x + 1).sin()` that is x, where eager saves the
sum. The caller may change such an input or result before the backward pass, so a copy is saved.
The kernel that reads the input, or makes the result, writes the copy too.

Nodes are known by name here, since the partitioner copies them and keeps their names.
"""

import operator
from collections.abc import Iterator, Set

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusec._private.aot_autograd import is_non_overlapping_and_dense_or_false
from fusec.frontends.torch.aliasing import bases, returned_by
from fusec.frontends.torch.nodes import add_before, aten, is_view
from fusec.frontends.torch.values import is_tensor, tensors_of, value_of

_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
_WHOLE_VIEWS = {
    *(aten.alias, aten.detach, aten.view, aten._unsafe_view, aten.expand),
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze),
}
"""The views that show every element of their operand."""


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def saved_by_eager(joint: Graph) -> set[str]:
    """Returns the names of the values that eager saves.

    Those are the forward values that autograd's formulas read, and the inputs of checkpointed ops.
    """
    saved: set[Node] = set()
    for node in reversed(joint.nodes):
        is_whole = getattr(node.target, "overloadpacket", None) in _WHOLE_VIEWS
        passes_on = node in saved and (is_whole or node.meta.get("recompute") in _RECOMPUTED)
        if passes_on or (_is_backward(node) and tensors_of(node)):
            saved.update(node.all_input_nodes)
    return {node.name for node in saved}


def copy_of_span(x: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the same strides, for a tensor with gaps or overlaps."""
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


def copy_of_storage(x: torch.Tensor) -> torch.Tensor:
    """Returns a copy for `as_strided`, which may read any of the storage."""
    whole = x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)
    return whole.clone().as_strided(x.shape, x.stride(), x.storage_offset())


def _views(node: Node) -> Iterator[Node]:
    for user in filter(is_view, node.users):
        yield user
        yield from _views(user)


def _copier(argument: Node) -> object:
    x = value_of(argument)
    if any(view.target is aten.as_strided.default for view in _views(argument)):
        return copy_of_storage
    if x.layout is not torch.strided or is_non_overlapping_and_dense_or_false(x):
        return aten.clone.default
    return copy_of_span


def _reads_beyond(node: Node, allowed: Set[str]) -> bool:
    """Returns whether the node has a reader that does not go through an allowed view."""
    return node.name not in allowed and any(
        not is_view(user) or _reads_beyond(user, allowed) for user in node.users
    )


def save_items_of_tuples(forward: GraphModule, backward: GraphModule, count: int) -> None:
    """Saves the items of a tuple in place of it.

    Under a memory budget the partitioner may save an op's tuple, which autograd refuses.
    """
    output = forward.graph.output_node()
    outputs: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    for argument in backward.graph.find_nodes(op="placeholder"):
        if is_tensor(argument) or not tensors_of(argument):
            continue
        position = [x.name for x in outputs[count:]].index(argument.name) + count
        whole, items = outputs[position], list(argument.users)
        outputs[position : position + 1] = [
            add_before(output, operator.getitem, whole, item.args[1]) for item in items
        ]
        for item in items:
            with backward.graph.inserting_before(argument):
                added = backward.graph.placeholder(f"saved_{item.name}")
            item.replace_all_uses_with(added, propagate_meta=True)
            backward.graph.erase_node(item)
        backward.graph.erase_node(argument)
    output.args = (tuple(outputs),)


def save_copies(forward: GraphModule, backward: GraphModule, count: int, allowed: Set[str]) -> None:
    """Saves copies of the inputs and results that eager does not save.

    The caller gets the first `count` outputs of the forward graph, and the rest are saved.
    """
    output = forward.graph.output_node()
    outputs: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    callers = {x for each in returned_by(forward.graph, count) for x in (each, *bases(each))}
    arguments = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    for position, x in enumerate(outputs[count:], count):
        chain = [x, *bases(x)]
        is_exposed = chain[-1].op == "placeholder" or chain[-1] in callers
        if not (is_exposed and is_tensor(x) and allowed.isdisjoint(each.name for each in chain)):
            continue
        if (argument := arguments.get(x.name)) and _reads_beyond(argument, allowed):
            outputs[position] = add_before(output, _copier(argument), x)
    output.args = (tuple(outputs),)
    forward.recompile()
