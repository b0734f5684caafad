"""Orders a graph as ops that run in torch, and parts that fusec compiles, in linear time.

      x --> exp --> sort --> mul        exp and cos are one part, then torch sorts, and then
       \\--> cos ------------^           mul is another. If nothing needed exp, cos would join mul.

Views, constants and arithmetic on sizes are free: they are repeated wherever they are needed.
"""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from itertools import accumulate

import torch
from torch.fx import Graph, Node

from fusec.costs import NEGLIGIBLE
from fusec.dialects.target import MEMORY
from fusec.frontends.torch.nodes import (
    ASSIGN,
    is_item,
    is_mutation,
    is_size_arithmetic,
    is_subgraph,
    is_view,
    readers,
    schema_of,
)
from fusec.frontends.torch.placement import PRODUCTS, Placer
from fusec.frontends.torch.pruning import is_tangent
from fusec.frontends.torch.repeats import Repeat, repeats_in
from fusec.frontends.torch.updates import is_update
from fusec.frontends.torch.values import SYMBOLIC, is_tensor, shape_of, tensors_of, value_of

Step = Node | list[Node]


def hoist_assignments(graph: Graph) -> None:
    """Moves each assignment up to where its value is made and the old one has been read."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    assignments = graph.find_nodes(op="call_function", target=ASSIGN)
    for node in assignments:
        waits = [*node.all_input_nodes, *readers(node.all_input_nodes[0])]
        waits = [x for x in waits if x is not node and x.op != "output"]
        last = max(waits, key=position.__getitem__)
        if last.op == "call_function" and not any(map(is_mutation, waits)):
            last.append(node)


def owner(node: Node) -> Node:
    """Returns the op that makes this value."""
    return owner(node.all_input_nodes[0]) if is_item(node) else node


class Schedule:
    """The steps of a graph. The `constant` nodes are free, since each part folds those it needs."""

    def __init__(
        self, graph: Graph, refused: Container[Node], placer: Placer, constant: Container[Node] = ()
    ) -> None:
        self.refused, self.placer, self.constant = refused, placer, constant
        self.is_backward = any(map(is_tangent, graph.find_nodes(op="placeholder")))
        self.free: set[Node] = set()
        self.reads: dict[Node, list[Node]] = {}
        """The values in memory that each op reads, through any free ops."""
        ops = []
        for node in graph.nodes:
            if node.op == "call_function" and self._is_free(node):
                self.free.add(node)
            elif node.op == "call_function" and not is_item(node):
                ops.append(node)
            self.reads[node] = self._beneath_free(node)
        self.steps = [step for run in self._runs(ops) for step in self._ordered(run)]

    def _is_free(self, node: Node) -> bool:
        if node in self.constant:
            return True
        if is_item(node):
            return node.all_input_nodes[0] in self.free
        if isinstance(value_of(node), SYMBOLIC):
            return is_size_arithmetic(node)
        has_operands = any(map(is_tensor, node.all_input_nodes))
        return node not in self.refused and (is_view(node) or not has_operands)

    def memory_of(self, node: Node) -> list[Node]:
        """Returns the values in memory that a node is, or is a view of."""
        return self.reads[node] if node in self.free else [node]

    def _beneath_free(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(x for each in node.all_input_nodes for x in self.memory_of(each)))

    def _waits_for(self, node: Node) -> list[Node]:
        waits = [*map(owner, self.reads[node])]
        if node.target is ASSIGN:
            waits += [x for x in readers(node.all_input_nodes[0]) if x is not node]
        return waits

    def _dependent_products(self, ops: list[Node]) -> list[int]:
        """Returns the position of each large product that needs one since the last such."""
        positions: list[int] = []
        after_product: set[Node] = set()
        for position, node in enumerate(ops):
            is_large = self.placer.is_large_product(node)
            follows = any(owner(x) in after_product for x in self.reads[node])
            if is_large and follows:
                positions.append(position)
                after_product = set()
            if is_large or follows:
                after_product.add(node)
        return positions

    def _crossing_bytes(self, ops: list[Node]) -> list[int]:
        """Returns the bytes that would cross a cut before each op."""
        position = {node: number for number, node in enumerate(ops)}
        last_read = {x: position[node] for node in ops for x in self.reads[node]}
        changes = [0] * (len(ops) + 1)
        for x, last in last_read.items():
            if owner(x) in position and x.target is not ASSIGN:
                size = _bytes_of(x)
                changes[position[owner(x)] + 1] += size
                changes[last + 1] -= size
        return [*accumulate(changes)]

    def _cuts(self, ops: list[Node]) -> set[int]:
        """Returns the positions before which a part ends, so that a model's layers are parts.

        Equal parts are compiled once. A backward pass is cut before each product that needs
        another, since a part frees its saved tensors only as it ends.
        """
        if self.is_backward:
            return set(self._dependent_products(ops))
        if not any(node.target in PRODUCTS for node in ops):
            return set()
        crossing = self._crossing_bytes(ops)
        cuts = self._cuts_between_blocks(ops, crossing)
        for repeat in repeats_in([*map(_likeness, ops)]):
            cuts.update(self._cuts_between_layers(ops, repeat, crossing, cuts))
        return cuts

    def _cuts_between_blocks(self, ops: list[Node], crossing: list[int]) -> set[int]:
        """Returns the places where less crosses than between the large products on either side."""
        products = self._dependent_products(ops)
        large = [n for n, node in enumerate(ops) if self.placer.is_large_product(node)]
        previous = dict(zip(large[1:], large, strict=False))
        # Of equal places the last is best, since a product then keeps the ops that follow it.
        places = [min(range(n, previous[n], -1), key=crossing.__getitem__) for n in products]
        widths = [math.inf, *(crossing[n] for n in places), math.inf]
        return {n for i, n in enumerate(places) if crossing[n] <= min(widths[i : i + 3])}

    def _cuts_between_layers(
        self, ops: list[Node], repeat: Repeat, crossing: list[int], cuts: Container[int]
    ) -> range:
        """Returns the places around equal layers whose products take long only to read weights.

        That is how a language model works out one token. A part gets as many layers as make its
        handover negligible, though two threads read.
        """
        start, stop, period = repeat
        first, second = (
            {x for node in ops[n : n + period] if node.target in PRODUCTS for x in self.reads[node]}
            for n in (start, start + period)
        )
        reading = self.placer.costs.transfer(sum(map(_bytes_of, first - second)), MEMORY)
        length = period * math.ceil(2 * NEGLIGIBLE * self.placer.handover / (reading or 1))
        if not reading or 2 * length > stop - start:
            return range(0)

        def cost(offset: int) -> tuple[int, bool, bool]:
            # The last of neighbouring equal places lets a product keep the ops that follow it.
            n = start + (offset or period)
            return crossing[n], crossing[n + 1] == crossing[n], n not in cuts

        return range(start + min(range(period), key=cost), stop + 1, length)

    def _runs(self, ops: list[Node]) -> Iterator[list[Node]]:
        """Cuts between layers, and around torch's own mutations.

        It also cuts before control flow that needs an updated input. A part writes to its inputs
        only after its last loop or branch, which would therefore have to read a copy.
        """
        run: list[Node] = []
        after_store: set[Node] = set()
        cuts = self._cuts(ops)
        for position, node in enumerate(ops):
            mutates = node in self.refused and is_mutation(node)
            needs_store = any(owner(x) in after_store for x in self.reads[node])
            is_control = node not in self.refused and any(map(is_subgraph, node.all_input_nodes))
            if mutates or position in cuts or (is_control and needs_store):
                yield run
                run, after_store = [], set()
                needs_store = False
            if needs_store or node.target is ASSIGN:
                after_store.add(node)
            run.append(node)
            if mutates:
                yield run
                run = []
        yield run

    def _ordered(self, run: list[Node]) -> Iterator[Step]:
        """Yields the steps in order. Parts have the even levels, and torch's ops the odd ones.

        Those start at -1, so an op that needs no part, such as a random draw, splits none.
        """
        inside = set(run)
        waits = {node: [x for x in self._waits_for(node) if x in inside] for node in run}
        level: dict[Node, int] = {}
        last_effect = -1
        for node in run:
            earliest = max((level.get(x, 0) for x in waits[node]), default=-1)
            if node not in self.refused:
                level[node] = earliest + earliest % 2
            elif _has_effect(node):
                level[node] = last_effect = max(earliest | 1, last_effect)
            else:
                level[node] = earliest | 1
        self._postpone(run, waits, level)
        levels: defaultdict[int, list[Node]] = defaultdict(list)
        for node in run:
            levels[level[node]].append(node)
        for number, nodes in sorted(levels.items()):
            yield from nodes if number % 2 else _by_device(nodes)

    def _postpone(
        self, run: list[Node], waits: dict[Node, list[Node]], level: dict[Node, int]
    ) -> None:
        """Moves each op to its first reader's part, unless it reads something made earlier.

        An update always joins it, since storing its result would copy all that it leaves alone.
        """

        def sink(kept: Container[Node]) -> dict[Node, int]:
            latest: dict[Node, int] = {}
            for node in reversed(run):
                if node in self.refused or node in kept or node not in latest:
                    latest[node] = level[node]
                for x in waits[node]:
                    latest[x] = min(latest.get(x, latest[node]), latest[node] & ~1)
            return latest

        latest, kept = sink(()), set()
        for node in (node for node in run if node not in self.refused):
            beside = (x in kept and level[x] == level[node] for x in waits[node])
            if latest[node] == level[node] or (any(beside) and not is_update(node)):
                kept.add(node)
        level.update(sink(kept))


def _strided(node: Node) -> list[torch.Tensor]:
    return [x for x in tensors_of(node) if x.layout is torch.strided and not x.is_nested]


def _bytes_of(node: Node) -> int:
    return sum(math.prod(shape_of(x)) * x.element_size() for x in _strided(node))


def _likeness(node: Node) -> Hashable:
    """Returns what an op shares with its counterparts in equal layers, whose symbols may differ."""
    sizes = (n for x in _strided(node) for n in x.shape if isinstance(n, int))
    return node.target, node.meta.get("stack_trace"), *sizes


def _has_effect(node: Node) -> bool:
    """Returns whether an op keeps its order, as random, collective and unknown ops do."""
    is_known = schema_of(node) is not None and node.target.namespace == "aten"  # type: ignore[union-attr]
    return not is_known or not node.users or node.is_impure()


def _by_device(nodes: list[Node]) -> list[list[Node]]:
    groups: defaultdict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        groups[tensors_of(node)[0].device].append(node)
    return list(groups.values())
