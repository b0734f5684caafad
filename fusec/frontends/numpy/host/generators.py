"""The random generators that a traced function makes.

With a constant seed, a generator's numbers are constants, until a draw depends on data or lies in
a loop or a branch. From there on, each call draws from a copy of the generator as it then was.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.frontends.numpy.capture.proxies import Watcher, new_proxy, watcher_of
from fusec.frontends.numpy.capture.state import specialise
from fusec.frontends.numpy.capture.trust import SEEDED, is_proxy, is_random, is_value
from fusec.frontends.numpy.creation import array
from fusec.frontends.numpy.guards import Source, call, expression, source_of
from fusec.frontends.numpy.host.running import GENERATORS
from fusec.frontends.numpy.host.templates import Unsuitable
from fusec.frontends.numpy.known import call_on_known
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.trace import current_trace

MAKERS = (np.random.default_rng, *SEEDED)


def _has_changed(seed: Any) -> bool:
    """Returns whether the seed is an integer that an earlier trace had another value of."""
    if type(seed) is not Number or seed.size_expression is not None or seed.is_specialised:
        return False
    shapes = current_trace().shapes
    if shapes.earlier and seed.example not in shapes.earlier:
        return True
    shapes.specialised.add(seed.example)
    return False


class Generators:
    def __init__(self) -> None:
        self._constant: dict[int, object] = {}
        """The scope of each generator whose numbers are still constants, by its `id`."""
        self._local: set[int] = set()
        """The generators that a loop or a branch makes, and that one copy could not stand for."""

    def make(self, maker: Any, args: Sequence[Any], kwargs: dict[str, Any], may_draw: bool) -> Any:
        """Returns the tracer for a new generator. Without a constant seed, each call makes it.

        Without `may_draw`, there can be no host call, so a seed is constant even if it has changed.
        """
        trace = current_trace()
        seeds = [tuple(x) if type(x) is list else x for x in (*args, *kwargs.values())]
        seeds = [x if may_draw and _has_changed(x) else specialise(x) for x in seeds]
        is_seeded = any(seed is not None for seed in seeds)

        def made(values: Sequence[Any]) -> Any:
            return maker(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )

        if is_seeded and all(is_value(x) or (not is_proxy(x) and is_random(x)) for x in seeds):
            return self._tracer_for(made(seeds))
        if is_seeded and trace.scope.parent is not None:
            raise Unsuitable
        examples, sources = zip(*map(self._seed, seeds), strict=True) if seeds else ((), ())
        given = ", ".join([*["{}"] * len(args), *(f"{name}={{}}" for name in kwargs)])
        source = expression(f"{{}}({given})", maker, *sources)
        return trace.captures.tracer_for(made(examples), source, "a generator")

    def _seed(self, seed: Any) -> tuple[Any, Source]:
        """Returns a seed's value, and the expression from which each call gets it."""
        if is_proxy(seed) and is_random((watcher := watcher_of(seed)).real):
            self.require_host_draws(watcher.real)
            return watcher.real, watcher.source
        if type(seed) is Number:
            return seed.example, seed.source
        if not is_value(seed):
            raise Unsuitable
        return seed, source_of(seed)

    def _tracer_for(self, made: Any) -> Any:
        trace = current_trace()
        if type(made) is list:
            return [*map(self._tracer_for, made)]
        if type(made) not in GENERATORS:
            return array(made) if type(made) is np.ndarray else made
        self._constant[id(made)] = trace.scope
        if trace.scope.parent is not None:
            self._local.add(id(made))
        watcher = Watcher(
            trace.captures, type(made), made, call(copy.deepcopy, made), "a generator"
        )
        return trace.captures.remember(made, new_proxy(watcher), watcher.source)

    def constant_draw(self, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Makes a draw now. Raises LookupError unless every call would get the same numbers."""
        generator = watcher_of(args[0]).real if args and is_proxy(args[0]) else None
        is_known = self._constant.get(id(generator)) is current_trace().scope
        if not is_known or any(map(is_proxy, (*args[1:], *kwargs.values()))):
            raise LookupError
        return self._tracer_for(call_on_known(partial(method, generator), args[1:], kwargs))

    def require_host_draws(self, generator: Any) -> None:
        if id(generator) in self._local:
            raise Unsuitable
        self._constant.pop(id(generator), None)
