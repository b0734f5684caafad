"""Removes from a backward graph all that eager would skip when some results get no gradient.

Zeros cannot stand for such a gradient, since zero times an infinite slope is NaN. A value is absent
if every gradient that it is made from is. So each gradient must be made from those that reach its
autograd node, and `tied_gradients` sees to that where a formula does not.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusec._private.aot_autograd import FunctionalTensor, graph_capture_wrappers
from fusec._private.torch import tree_leaves
from fusec.frontends.torch.nodes import arguments_of, aten, propagate_fake_value
from fusec.frontends.torch.values import is_tensor, memory_order, tensors_of, value_of

Gradients = Sequence[torch.Tensor | None]


@torch.library.custom_op("fusec::tie", mutates_args=())
def _tie(x: torch.Tensor, gradients: list[torch.Tensor]) -> torch.Tensor:
    """Returns a copy of x, which is absent only if all those gradients are."""
    return x.clone()


_tie.register_fake(lambda x, gradients: x.clone())


def is_tangent(node: Node) -> bool:
    """Returns whether the node is the gradient of a result.

    AOTAutograd names its effect tokens alike.
    """
    is_named = node.name.startswith("tangents") and "token" not in node.name
    return node.op == "placeholder" and is_named and is_tensor(node)


def _tie_gradients(roots: Sequence[Any]) -> None:
    tracer = get_proxy_mode().tracer  # type: ignore[union-attr]

    @cache
    def is_gradient(node: Node) -> bool:
        if node.op == "placeholder":
            return is_tangent(node)
        may_be = node.meta.get("partitioner_tag") != "is_forward" and bool(tensors_of(node))
        return may_be and any(map(is_gradient, node.all_input_nodes))

    def is_loose(x: object) -> bool:
        if not isinstance(x, FunctionalTensor):
            return False
        slot = get_proxy_slot(x.from_functional(), tracer, None)
        return slot is None or not is_gradient(slot.proxy.node)

    def tie_outgoing(outgoing: Gradients, incoming: Gradients) -> Gradients:
        given = [x for x in incoming if isinstance(x, FunctionalTensor)]
        return tuple(_tie(x, given) if given and is_loose(x) else x for x in outgoing)

    def tie_incoming(incoming: Gradients) -> Gradients:
        """Ties a custom function's gradients together.

        Eager runs it if any result gets a gradient, with zeros for the rest.
        """
        given = [x for x in incoming if isinstance(x, FunctionalTensor)]
        if len(given) < 2:
            return incoming
        return tuple(_tie(x, given) if isinstance(x, FunctionalTensor) else x for x in incoming)

    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            node.register_hook(tie_outgoing)
            if isinstance(node, BackwardCFunction):
                node.register_prehook(tie_incoming)


@contextmanager
def tied_gradients() -> Iterator[None]:
    """Ties each gradient to those that reach its autograd node, while AOTAutograd traces.

    It patches the only function that is shown the autograd graph before it is traced.
    """
    name = "setup_stacktrace_preservation_hooks"
    original = getattr(graph_capture_wrappers, name)

    def set_up(roots: Sequence[Any]) -> None:
        original(roots)
        _tie_gradients(roots)

    with patch.object(graph_capture_wrappers, name, set_up):
        yield


def _can_replace(x: Node, node: Node) -> bool:
    a, b = value_of(x), value_of(node)
    if not is_tensor(x) or (a.dtype, a.layout, a.device) != (b.dtype, b.layout, b.device):
        return False
    is_strided = a.layout is torch.strided
    facts = [(*t.shape, *(t.stride() if is_strided else ())) for t in (a, b)]
    return statically_known_true(sym_eq(*facts))


def _added(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta.update(like.meta)
    return node


def _zeros(graph: Graph, like: Node) -> Node:
    x = value_of(like)
    order = memory_order(x) if x.layout is torch.strided else range(x.ndim)
    sizes = graph.materialize_symints([x.shape[axis] for axis in order])
    zeros = _added(graph, like, aten.full.default, sizes, 0, dtype=x.dtype, device=x.device)
    with x.fake_mode:
        zeros.meta["val"] = torch.empty([x.shape[n] for n in order], dtype=x.dtype, device=x.device)
    transposed = _added(
        graph, like, aten.permute.default, zeros, [*map(order.index, range(x.ndim))]
    )
    propagate_fake_value(transposed)
    return transposed


def pruned(source: Graph, missing: Set[Node]) -> tuple[Graph, list[int]]:
    """Returns the graph without those tangents, and the positions of the arguments it keeps."""
    graph, absent = Graph(), set(missing)
    gradients = set(filter(is_tangent, source.nodes))
    copies: dict[Node, Node] = {}

    def copy_of(x: Node) -> Node:
        """Returns the copy of a node, or zeros for an absent gradient.

        As in eager, those go to an op such as `cat` that also reads a gradient that is there.
        """
        if x not in copies:
            copies[x] = _zeros(graph, x)
        return copies[x]

    for node in source.nodes:
        read = [x for x in node.all_input_nodes if x in gradients]
        if read and tensors_of(node):
            gradients.add(node)
        if node.op == "output":
            results = tree_leaves(node.args)
            graph.output(tuple(None if x is None or x in absent else copies[x] for x in results))
        elif node in absent or (node in gradients and read and absent.issuperset(read)):
            absent.add(node)
        elif node.target is torch.ops.fusec.tie.default:
            x = node.all_input_nodes[0]
            copies[node] = copy_of(x)
            if not _can_replace(x, node):
                copies[node] = _added(graph, node, aten.clone.default, copy_of(x))
        elif node.target is aten.add.Tensor and (term := _only_term(node, absent)):
            copies[node] = copies[term]
        else:
            copies[node] = graph.node_copy(node, copy_of)
    graph.eliminate_dead_code()
    kept = []
    for position, node in enumerate(source.find_nodes(op="placeholder")):
        if node in absent:
            continue
        if copies[node].users or not is_tensor(node):
            kept.append(position)
        else:
            graph.erase_node(copies[node])
    return graph, kept


def _only_term(node: Node, absent: Set[Node]) -> Node | None:
    """Returns the term that a sum comes to if its other term is absent, or else None."""
    a, b, scale = arguments_of(node)
    term = a if b in absent else b if a in absent and scale == 1 else None
    return term if isinstance(term, Node) and _can_replace(term, node) else None
