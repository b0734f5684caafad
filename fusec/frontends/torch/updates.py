"""Puts the updates of a graph's inputs back in place, where functionalisation made copies.

    a = index_put(x, ...)          a = index_put(x, ...)
    y = attention(a)               x1 = copy_(x, a)         a store of the rows that change
    b = index_put(a, ...)    -->   y = attention(x1)        which reads x itself, in any part
    copy_(x, b)                    b = index_put(x1, ...)
                                   x2 = copy_(x1, b)

The schedule keeps each update in one part with its `copy_`, so no version of x is a part's result.
"""

from collections.abc import Container

from torch.fx import Graph, Node

from fusec.frontends.torch.nodes import ASSIGN, aten, is_item, is_mutation, is_view, readers
from fusec.frontends.torch.values import value_of

_SCATTERS = {
    *(aten.index_put, aten._unsafe_index_put, aten.index_copy, aten.index_add, aten.index_fill),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_reduce),
}
_UPDATES = {*_SCATTERS, aten.slice_scatter, aten.select_scatter}
_READING_STRIDES = {aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy}


def _packet(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def is_scatter(node: Node) -> bool:
    """Returns whether the node is an update that takes its positions from a tensor."""
    return _packet(node) in _SCATTERS


def is_update(node: Node) -> bool:
    """Returns whether the node gives its first operand with a part changed."""
    return _packet(node) in _UPDATES


def _is_exposed(node: Node, aliases: Container[Node] = ()) -> bool:
    """Returns whether anything can tell which memory the node lies in, but for the `aliases`."""
    for user in node.users:
        is_leaving = user.op == "output" and node not in aliases
        if is_leaving or _exposes_operand(user, aliases):
            return True
    return False


def _exposes_operand(user: Node, aliases: Container[Node]) -> bool:
    return _packet(user) in _READING_STRIDES or (is_view(user) and _is_exposed(user, aliases))


def may_close_gaps(node: Node) -> bool:
    """Returns whether a result may be dense, though torch gives it the gaps of a view."""
    return (is_update(node) or node.target is aten.copy.default) and not _is_exposed(node)


def _layout(node: Node) -> str:
    """Returns the type, shape and strides as text.

    Comparing symbolic sizes as text adds no guard.
    """
    return f"{value_of(node).dtype}{value_of(node).shape}{value_of(node).stride()}"


def _versions(assignment: Node, refused: Container[Node]) -> list[Node]:
    """Returns the input after each of its updates, if nothing but updates make its last value."""
    argument, node = assignment.all_input_nodes[0], assignment.all_input_nodes[-1]
    versions: list[Node] = []
    version = None
    while node is not argument:
        if node in refused or is_item(node) or not (is_update(node) or is_view(node)):
            return []
        if version is None and _layout(node) == _layout(argument):
            version = node
        if version is not None and is_update(node):
            versions.append(version)
            version = None
        node = node.all_input_nodes[0]
    return versions[::-1] if assignment.args[1] in versions[:1] else []


def store_updates(graph: Graph, refused: Container[Node], returned: Container[Node]) -> None:
    """Assigns each version of an updated input at once, and has later ops read the input.

    A view of the last version that is `returned` to the caller is a view of the input in eager.
    Whatever else leaves the graph is saved for the backward pass, and needs memory of its own.
    """
    position = {node: (number, 0) for number, node in enumerate(graph.nodes)}
    for assignment in graph.find_nodes(op="call_function", target=ASSIGN):
        stored = assignment.all_input_nodes[0]
        if assignment in refused or sum(map(is_mutation, readers(stored))) > 1:
            continue
        if not (versions := _versions(assignment, refused)):
            continue
        for version in versions:
            waits = (x for x in readers(stored) if x is not assignment and x.op != "output")
            last = max([stored, version, *waits], key=position.__getitem__)
            later = [x for x in version.users if position[x] > position[last]]
            with graph.inserting_after(last):
                stored = graph.call_function(ASSIGN, (stored, version))
            stored.meta.update(assignment.meta)
            position[stored] = position[last][0], position[last][1] + 1
            aliases = returned if version is versions[-1] else ()
            for user in (x for x in later if x is not assignment and x.op != "output"):
                if not _exposes_operand(user, aliases):
                    user.replace_input_with(version, stored)
        assignment.replace_all_uses_with(stored)
        graph.erase_node(assignment)
