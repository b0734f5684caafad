"""Loops of small steps that append to a list, and may end at any step.

No room can be made for all their items, and a list that grows keeps a loop out of one kernel. So
such a loop goes in *rounds*: an outer loop doubles the room, and a counted inner one fills it.
"""

from collections.abc import Hashable
from dataclasses import replace

from fusec.dialects.index import Index, minimum
from fusec.frontends.numpy.control.loops import GOES_ON, IN_ROUNDS, Body, LoopBuilder, Values
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import from_size
from fusec.frontends.numpy.positions import dynamic_size
from fusec.frontends.numpy.python_arithmetic import tensor_of
from fusec.frontends.numpy.trace import current_trace

FIRST_STEPS = 64
_TAKEN, _IS_UNBROKEN = ("steps taken",), ("is unbroken",)


def build_loop(site: Hashable, count: Index | None, body: Body) -> Values:
    """Adds a loop to the trace, in rounds if an earlier attempt has asked for that."""
    trace, whole = current_trace(), LoopBuilder(site, count, body)
    if (site, IN_ROUNDS) not in trace.shapes.strategies:
        return whole.build()

    def one_round(_: Index | None, values: Values) -> Values:
        taken = dynamic_size(values[_TAKEN], 0, 1) if type(values[_TAKEN]) is Converted else 0
        steps = taken + FIRST_STEPS
        if count is not None:
            steps = minimum(steps, count - taken)
            if whole.runs_once:
                trace.require(count - taken - 1, "a round of a loop has no step")

        def step(number: Index | None, values: Values) -> Values:
            assert number is not None
            return body.run(None if count is None else taken + number, values)

        read = {key: values[key] for key in body.read}
        inner = LoopBuilder(site, steps, replace(body, run=step, read=read), makes_room=True)
        given = inner.build()
        given = {key: x for key, x in given.items() if key not in inner.slots | inner.made}
        given[_TAKEN] = from_size(2 * taken + FIRST_STEPS)
        given[GOES_ON] = given[_IS_UNBROKEN] = Converted(given[GOES_ON], bool)
        if count is not None:
            given[GOES_ON] &= from_size(count - 2 * taken - FIRST_STEPS) > 0
        return given

    rounds = replace(body, run=one_round, read=body.read | {_TAKEN: 0})
    values = LoopBuilder(site, None, rounds).build()
    return values | {GOES_ON: tensor_of(values[_IS_UNBROKEN])}
