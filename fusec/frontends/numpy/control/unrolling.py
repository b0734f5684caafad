"""Decides which loops Python runs as they are traced. Their steps can then fuse with each other."""

from __future__ import annotations

from types import CodeType
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from fusec.dialects.errors import places
from fusec.dialects.limits import MAX_OPS
from fusec.frontends.numpy.control.iterables import Iterable
from fusec.frontends.numpy.trace import Strategy, current_trace

MOST_STEPS = 16
MOST_GIVEN_STEPS = 8
"""The same limit, for a count that is an argument. Once that has changed, the loop is the IR's."""
MOST_STORING_STEPS = 4
"""The same limit, for steps that store to parts of arrays, which seldom fuse."""
MOST_CONSTANT_STEPS = 1024
"""The same limit, for a loop that computes nothing but constants."""
MOST_OPS = 192
"""The most ops in the steps of a loop that need not be unrolled, bar the last."""
MOST_FORCED_STEPS, MOST_FORCED_OPS = 16, 2048
"""A loop that cannot be the IR's is given up once it is past both of these.

One whose counter picks objects, such as the layers in a list, may have eight times the ops.
"""
OPS_OF_A_BLOCK = 16
"""The ops that take as long to compile as the kernel which a loop or a branch adds."""


class Unrolling:
    """Watches one loop as it is unrolled, and starts the trace again if that proves a mistake."""

    def __init__(self, site: tuple[CodeType, int], iterable: Iterable | None) -> None:
        self.trace = trace = current_trace()
        self.site, self.iterable = site, iterable
        self.steps, self.first_op, self.first_guard = 0, trace.op_count, len(trace.guards.needed)
        self.partial_writes, self.first_block = trace.partial_writes, len(trace.sites)
        strategy = trace.shapes.strategies.get(site)
        self.is_forced = strategy is Strategy.UNROLLED
        is_countable = iterable is None or iterable.items is not None
        self.is_optional = is_countable and strategy is None
        self.is_wanted = self.is_forced or not is_countable or (self.is_optional and self._is_short)

    @property
    def _is_short(self) -> bool:
        if (iterable := self.iterable) is None or iterable.length is None:
            return iterable is None
        if iterable.is_given and self.trace.shapes.earlier:
            return False
        if iterable.is_constant:  # It may only work out constants, which `note_step` finds out.
            return iterable.length <= MOST_CONSTANT_STEPS
        return iterable.length <= (MOST_GIVEN_STEPS if iterable.is_given else MOST_STEPS)

    def __enter__(self) -> None:
        self.trace.unrollings.append(self)

    def __exit__(self, *error: object) -> None:
        self.trace.unrollings.pop()

    def _stage(self) -> BaseException:
        return self.trace.shapes.revise(self.site, Strategy.STAGED)

    def note_staged(self) -> None:
        """Stages the loops around this one too, so that its body is compiled only once."""
        around = [
            each
            for each in self.trace.unrollings
            if each.is_optional and (each.iterable is None or each.iterable.length > 1)
        ]
        for each in around:
            self.trace.shapes.strategies[each.site] = Strategy.STAGED
        if around:
            raise around[0]._stage()

    def note_uncertain(self, flag: Any) -> None:
        """Takes note that only a run can tell whether the loop has come this far."""
        if self.is_optional:
            raise self._stage()
        if self.iterable is None or not self.iterable.is_private:
            flag.refuse()

    def note_step(self) -> None:
        trace, ops = self.trace, self.trace.op_count - self.first_op
        self.steps += 1
        length = max(self.steps, (self.iterable and self.iterable.length) or 0)
        has_work = ops or len(trace.guards.needed) - self.first_guard > MOST_OPS
        most = MOST_STEPS if trace.partial_writes == self.partial_writes else MOST_STORING_STEPS
        is_long = length > (most if has_work else MOST_CONSTANT_STEPS)
        if self.is_optional and (ops > MOST_OPS or is_long):
            raise self._stage()
        if self.steps > MOST_CONSTANT_STEPS and not has_work:  # Python is far quicker at those.
            raise trace.shapes.revise(self.site[0], Strategy.UNROLLED)
        if self.is_forced and not trace.is_on_device:
            self._check_budget()

    def _check_budget(self) -> None:
        trace = self.trace
        trace.forced_steps += 1
        outermost = next(each for each in trace.unrollings if each.is_forced)
        blocks, guards = len(trace.sites), len(trace.guards.needed)
        ops = (
            trace.op_count - outermost.first_op + OPS_OF_A_BLOCK * (blocks - outermost.first_block)
        )
        cause, is_over_objects = trace.shapes.causes[self.site]
        most = MOST_FORCED_OPS * (8 if is_over_objects else 1)
        if trace.numpy.host.lessons.is_strict:  # A slow compile is better than an error.
            steps_in_all = (outermost.iterable and outermost.iterable.length) or 0
            most = MAX_OPS * (outermost.steps + 1) // max(steps_in_all, outermost.steps + 1)
        if (
            trace.forced_steps > MOST_FORCED_STEPS
            and max(ops, (guards - self.first_guard) // 8) > most
        ):
            raise trace.break_off(f"a long loop cannot be compiled, as {cause}")

    def remark(self, location: LocationAttr) -> None:
        """Notes for the report why the loop is unrolled."""
        if self.trace.op_count > self.first_op:
            why = "it is short" if self.is_optional else "it goes over Python's objects"
            why = self.trace.shapes.causes[self.site][0] if self.is_forced else why
            place = "".join(places(location)[:1])
            self.trace.remarks[f"the loop at {place} is unrolled, as {why}"] = None
