"""Runs an assembled graph while `fusec.profile` or `torch.profiler` watches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from time import perf_counter
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.flop_counter import flop_registry

from fusec._private.torch import profiler_range, tree_leaves
from fusec.dialects.index import Indices
from fusec.explain.report import counted
from fusec.frontends.torch.nodes import is_view, name_of, place_name, source_line
from fusec.frontends.torch.values import DTYPES
from fusec.runtime import observing
from fusec.runtime.observing import Site, Summary, Work

Function = Callable[..., Any]
Renames = Mapping[str, str]
"""Maps the modules that a shared part was compiled from to those of one of its uses."""


class _Ranges:
    """Gives each launch a range in torch's trace."""

    def __init__(self) -> None:
        self.open: list[Any] = []

    def begin(self, site: Site) -> None:
        if site.target != "torch":
            self.open.append(each := profiler_range(_range_name(site)))
            each.__enter__()

    def end(self, site: Site, sizes: tuple[int, ...], seconds: float) -> None:
        self.close()

    def close(self) -> None:
        while self.open:
            self.open.pop().__exit__(None, None, None)


@lru_cache(maxsize=1 << 12)
def _range_name(site: Site) -> str:
    return f"fusec::{counted(site.summary.ops)}"


@contextmanager
def in_torch_trace() -> Iterator[None]:
    ranges = _Ranges()
    try:
        with observing.here(ranges):
            yield
    finally:
        ranges.close()


def _tensors(*values: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.dtype in DTYPES]


def _described(tensors: Sequence[torch.Tensor]) -> tuple[tuple[Indices, str], ...]:
    return tuple((tuple(x.shape), DTYPES[x.dtype].name) for x in tensors if x.numel() != 1)


def _work(node: Node, args: Any, kwargs: Any, result: Any) -> Work[Any]:
    """Returns the work of an op in torch. Only its products count as arithmetic."""
    read, written = _tensors(args, kwargs), _tensors(result)
    most = max((x.untyped_storage().nbytes() for x in (*read, *written)), default=0)
    if any(x.dtype is torch.int64 for x in read):  # Indices pick only a part of a tensor.
        most = min((x.nbytes for x in (*read, *written) if x.is_floating_point()), default=most)
    sizes = (
        [min(x.nbytes, x.untyped_storage().nbytes(), most) for x in xs] for xs in (read, written)
    )
    count = flop_registry.get(getattr(node.target, "overloadpacket", None))
    terms = count(*args, **kwargs, out_val=result) // 2 if count else 0
    return Work(*map(sum, sizes), terms, terms)  # type: ignore[call-arg]


def _timing(node: Node, op: Function) -> Function:
    """Returns a function that runs an op that is left to torch, and reports it as a launch."""
    line, place, sites = source_line(node), place_name(node), dict[object, Site]()
    lines, nodes = (f"{line[0]}:{line[1]}",) if line else (), (place,) if place else ()

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = perf_counter()
        result = op(*args, **kwargs)
        seconds = perf_counter() - started
        read, written = _tensors(args, kwargs), _tensors(result)
        # An op on a GPU has only been queued.
        if all(x.is_cpu and x.layout is torch.strided for x in (*read, *written)):
            if (key := (_described(read), _described(written))) not in sites:
                summary = Summary(ops=(name_of(node),), lines=lines, nodes=nodes)
                work = _work(node, args, kwargs, result)
                summary = summary._replace(reads=key[0], writes=key[1], work=work)
                sites[key] = Site(summary, 0, "torch")
            observing.end(sites[key], {}, seconds)
        return result

    return timed


def _renaming(call: Function, renames: Renames) -> Function:
    @cache
    def rename(site: Site) -> Site:
        nodes = tuple(renames.get(name, name) for name in site.summary.nodes)
        return Site(site.summary._replace(nodes=nodes), site.position, site.target)

    def renamed(*tensors: torch.Tensor) -> Any:
        with observing.relabelled(rename):
            return call(*tensors)

    return renamed


def instrumented(graph: Graph, parts: Mapping[Node, Renames], ops: Mapping[Node, Node]) -> Graph:
    """Returns a copy of a graph that reports to observers.

    `parts` has the nodes that call parts, and `ops` the source of each that calls an op in torch.
    """
    copy, values = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        values[node] = new = copy.node_copy(node, values.__getitem__)
        if node in parts:
            new.target = _renaming(node.target, parts[node])
        elif node in ops and node.op == "call_function" and not is_view(ops[node]):
            new.target = _timing(ops[node], node.target)
    return copy
