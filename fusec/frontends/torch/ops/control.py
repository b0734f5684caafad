"""torch's higher-order ops, as loops and branches. A subgraph is given as a Python function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import flow, loops
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import picked
from fusec.dialects.index import Index
from fusec.dialects.ranges import is_nonnegative
from fusec.frontends.torch.ops.registry import Site, converts, require

Subgraph = Callable[..., list[Any]]
higher_order = torch.ops.higher_order


def _condition(given: flow.Condition | bool) -> flow.Condition:
    return int(given) - 1 if isinstance(given, bool) else given


def _tensors(site: Site, results: Sequence[Any], first: int = 0) -> list[Tensor]:
    """Leaves out the results that are not tensors, such as a gradient that is None."""
    return [x for x, spec in zip(results, site.specs[first:], strict=False) if spec is not None]


def _in_their_places(site: Site, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [None if spec is None else next(remaining) for spec in site.specs]


@converts(higher_order.cond)
def cond(
    site: Site, predicate: flow.Condition, then: Subgraph, other: Subgraph, operands: Sequence[Any]
) -> list[Tensor | None]:
    bodies = (lambda body=body: _tensors(site, body(*operands)) for body in (then, other))
    return _in_their_places(site, flow.branch(site.builder, _condition(predicate), *bodies))


@converts(higher_order.while_loop)
def while_loop(
    site: Site, condition: Subgraph, body: Subgraph, initial: Sequence[Any], closed: Sequence[Any]
) -> list[Tensor]:
    def carried(values: Sequence[Tensor | Index]) -> list[Tensor]:
        integers = (x for x in values if not isinstance(x, Tensor))
        require(all(is_nonnegative(x, {}) for x in integers), "a carried integer may be negative")
        return [x if isinstance(x, Tensor) else site.builder.fill(x, I64) for x in values]

    return flow.while_loop(
        site.builder,
        carried(initial),
        lambda *states: _condition(condition(*states, *closed)[0]),
        lambda *states: carried(body(*states, *closed)),
    )


@converts(higher_order.scan)
def scan(
    site: Site,
    body: Subgraph,
    initial: Sequence[Tensor],
    xs: Sequence[Tensor],
    closed: Sequence[Any],
) -> list[Tensor | None]:
    count = len(initial)

    def step(at: Index, *states: Tensor) -> list[Tensor]:
        results = body(*states, *(picked(x, 0, at) for x in xs), *closed)
        return results[:count] + _tensors(site, results[count:], count)

    return _in_their_places(site, loops.scan(site.builder, xs[0].shape[0], initial, step))


@converts(higher_order.map_impl)
def map_(
    site: Site, body: Subgraph, xs: Sequence[Tensor], closed: Sequence[Any]
) -> list[Tensor | None]:
    return scan(site, body, [], xs, closed)
