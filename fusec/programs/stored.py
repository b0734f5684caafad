"""Keeps lowered functions in the cache, so that a later process need not fuse and lower again."""

import pickle
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.dialects.graph.parameters import Parameter, parameters_in
from fusec.dialects.listing import built, canonical, is_listable, listed
from fusec.fusion.named import plugins
from fusec.targets import cache
from fusec.targets.cpu.engine import environment


class Entry:
    """The cache entry for a function's lowered IR, and for any plain data that goes with that.

    Its key covers all that lowering reads but the code of users' ops and fusions, and the values of
    weights. A function whose lowering may have depended on either has no entry.
    """

    def __init__(self, function: FuncOp, policy: str) -> None:
        source = canonical(listed(function))
        self.is_possible = not plugins.PASSES and is_listable(function)
        parameters = parameters_in(function)
        bound = [op.is_bound for op in parameters]
        self.key = cache.key_of(environment(), np.__version__, policy, source, bound)
        self.names = {str(op.key): op.key for op in parameters}
        self.reads = Parameter.reads

    def read(self) -> tuple[FuncOp, Any] | None:
        if not self.is_possible or (stored := cache.read(self.key)) is None:
            return None
        listing, facts = pickle.loads(stored)
        for op in parameters_in(function := built(listing)):
            op.key = self.names[op.key]
        return function, facts

    def write(self, lowered: FuncOp, facts: object) -> None:
        has_new_weights = any(op.key not in self.names for op in parameters_in(lowered))
        if self.is_possible and Parameter.reads == self.reads and not has_new_weights:
            cache.write(self.key, pickle.dumps((listed(lowered), facts)))
