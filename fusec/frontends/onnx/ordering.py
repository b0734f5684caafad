"""Sorts a graph's nodes topologically. Not every tool writes them in such an order."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from fusec.dialects.errors import FusecError, node_place
from fusec.frontends.onnx.model import Graph, Node


def _reads(node: Node) -> Iterator[str]:
    """Yields the node's inputs, and the names that its subgraphs capture from outside."""
    yield from filter(None, node.inputs)
    for graph in node.attributes.values():
        if isinstance(graph, Graph):
            own = {*graph.inputs, *graph.weights}
            for inner in graph.nodes:
                yield from (name for name in _reads(inner) if name not in own)
                own.update(inner.outputs)
            yield from (name for name in graph.outputs if name not in own)


def in_order(graph: Graph) -> Graph:
    """Returns the graph with its nodes sorted, and in the file's order as far as they can be.

    Subgraphs must be in order already.
    """
    nodes, given = graph.nodes, {*graph.inputs, *graph.weights}
    makers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        makers.update({x: at for x in node.outputs if x not in makers and x not in given})
    needs = {at: [makers[x] for x in _reads(node) if x in makers] for at, node in enumerate(nodes)}
    if all(maker < at for at, needed in needs.items() for maker in needed):
        return graph
    counts = Counter([*given, *(name for node in nodes for name in node.outputs if name)])
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise FusecError(f"its nodes are out of order, and {repeated[0]!r} is given twice")
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = [node_place(nodes[at].op, nodes[at].label) for at in error.args[1]]
        shown = cycle if len(cycle) <= 8 else [*cycle[:6], "...", cycle[-1]]
        raise FusecError(f"its nodes form a cycle: {' -> '.join(shown)}") from None
    ready: list[int] = []
    ordered: list[Node] = []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        sorter.done(at := heapq.heappop(ready))
        ordered.append(nodes[at])
    return replace(graph, nodes=tuple(ordered))
