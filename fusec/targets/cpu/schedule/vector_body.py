"""Copies a scalar loop body so that it runs several iterations at once, one in each lane."""

from collections.abc import Callable, Iterable, Mapping

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import new_op
from fusec.dialects import lanewise, loop
from fusec.dialects.dtypes import BOOL
from fusec.dialects.index import (
    Index,
    coefficient,
    names,
    substitute,
    terms,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.ranges import Conditions, without_short_runs
from fusec.dialects.scalar import Scalar, ScalarBuilder, describe, value_type, where
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.lanes import interleave, lane, scan_lanes, shuffle
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.steps import likeliest_step

LANE = loop.LANE.text
Accumulate = Callable[[loop.Reduce, Index, Scalar], None]


def is_padded(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, loop.Local) and buffer.owner.padded


class VectorBody:
    """Builds the vector copies of a body. Values that are the same in every lane stay scalars.

    `remaining`, in a loop's last vector, is the number of lanes in use. `decided` gives the
    values of any conditions that are known here. At an `edge`, more of the loop may follow.
    """

    def __init__(
        self,
        scalars: ScalarBuilder,
        lanes: int,
        remaining: Index | None,
        accumulate: Accumulate,
        decided: Mapping[Index, int],
        edge: bool = False,
    ) -> None:
        self.edge = edge
        self.scalars = scalars
        self.decided = decided
        self.lanes = lanes
        self.remaining = remaining
        self.in_use: Conditions = () if remaining is None else (remaining - 1 - loop.LANE,)
        self.accumulate = accumulate
        self.varying_names = {LANE} if lanes > 1 else set()
        self.values: dict[SSAValue, SSAValue] = {}
        self.position: dict[str, Index] = {}
        self.copies = 0
        self.groups: dict[tuple[type, SSAValue, Index], dict[int, list[loop.Access]]] = {}
        """Unconditional loads and stores whose addresses differ by constants."""

    def prefetch(self, nest: loop.Nest, position: Mapping[str, Index], late: bool = False) -> None:
        """Prefetches each cache line that the vector spans. A gathered address is known `late`."""
        guards: dict[Conditions, loop.If] = {}
        for op in (op for op in nest.body.ops if isinstance(op, loop.Prefetch)):
            if names(op.at).isdisjoint(nest.gathered) == late:
                continue
            if op.when not in guards:
                guards[op.when] = self.scalars.insert(loop.If.make(when=op.when))
            at = substitute(op.at, position)
            step, per_line = likeliest_step(coefficient(at, LANE)), elements_per_line(op.buffer)
            step = step if isinstance(step, int) else 1  # It was guessed to be short.
            for offset in range(0, step * self.lanes, per_line if step > 0 else -per_line):
                line = substitute(at, {LANE: 0}) + offset
                guards[op.when].body.add_op(loop.Prefetch.make(op.operands, at=line))

    def copy(self, nest: loop.Nest, position: Mapping[str, Index]) -> None:
        """Adds one copy of the body, with loop variables replaced as given."""
        self.position = dict(position)
        self.copies += 1
        for op in nest.body.ops:
            self.scalars.location = op.location
            if not isinstance(op, loop.Prefetch):
                self._copy_op(op)
        if self.copies == 1:
            self.prefetch(nest, self.position, late=True)

    def _varies(self, *expressions: Index) -> bool:
        return any(not self.varying_names.isdisjoint(names(each)) for each in expressions)

    def _get(self, value: SSAValue, lanes: int = 0) -> Scalar:
        scalar = self.scalars.wrap(self.values.get(value, value))
        return scalar.spread(lanes) if lanes else scalar

    def _emit(self, op: Operation, operands: list[SSAValue], lanes: int) -> Operation:
        types = [value_type(describe(result.type)[0], lanes) for result in op.results]
        new = new_op(type(op), operands, types, op.properties)
        self.values.update(zip(op.results, new.results, strict=True))
        if isinstance(new, loop.Access | loop.Holds) and self.decided:
            new.when = tuple(self.decided.get(condition, condition) for condition in new.when)
        if isinstance(new, Op):
            new.map_expressions(self._placed)
        return self.scalars.insert(new)

    def _placed(self, index: Index) -> Index:
        return without_short_runs(substitute(index, self.position), {LANE: self.lanes})

    def _copy_op(self, op: Operation) -> None:
        if isinstance(op, loop.Let):
            name = variable(f"{op.var}.{self.copies}")
            self.position[op.var.text] = name
            value = self._get(op.operands[0])
            self._emit(op, [value.value], value.lanes)
            if value.lanes > 1:
                self.varying_names.add(name.text)
        elif isinstance(op, loop.Reduce):
            self._reduce(op)
        elif isinstance(op, loop.Scan):
            self._scan(op)
        elif isinstance(op, loop.Access):
            self._access(op)
        else:
            own = op.expressions() if isinstance(op, Op) else []
            lanes = self._lanes(list(op.operands), own)
            operands = [self._get(operand, lanes) for operand in op.operands]
            if (
                isinstance(op, lanewise.Call) and lanes > 1
            ):  # It may not return, given a spare lane.
                operands[0] = self._masked(operands[0], operands[0].like(False))
            self._emit(op, [each.value for each in operands], lanes)

    def _lanes(self, operands: list[SSAValue], expressions: Iterable[Index]) -> int:
        varies = self._varies(*map(self._placed, expressions))
        return self.lanes if varies or any(self._get(x).lanes > 1 for x in operands) else 1

    def _access(self, op: loop.Access) -> None:
        stored = list(op.operands[:-1])
        lanes = self._lanes(stored, op.expressions())
        new = self._emit(op, [*(self._get(x, lanes).value for x in stored), op.buffer], lanes)
        assert isinstance(new, loop.Access)
        self.adopt(new, lanes > 1)

    def adopt(self, op: loop.Access, is_vector: bool) -> None:
        """Masks an access to the lanes in use, and notes it for merging."""
        if isinstance(op, loop.Load | loop.Store) and not op.when:
            offset = terms(op.at).get((), 0)
            group = self.groups.setdefault((type(op), op.buffer, op.at - offset), {})
            group.setdefault(offset, []).append(op)
        if is_vector:
            op.when += self.stored_in(op.buffer) if isinstance(op, loop.Store) else self.in_use

    def stored_in(self, buffer: SSAValue) -> Conditions:
        """Returns the mask that a store to this buffer needs."""
        return () if is_padded(buffer) and not self.edge else self.in_use

    def _masked(self, value: Scalar, otherwise: Scalar) -> Scalar:
        if not self.in_use:
            return value
        holds = loop.Holds.make((), [value_type(BOOL, self.lanes)], when=self.in_use)
        return where(self.scalars.wrap(self.scalars.insert(holds).result), value, otherwise)

    def _reduce(self, op: loop.Reduce) -> None:
        accumulator = Accumulator.of(op)
        term = self._get(op.operands[0], self.lanes).bitcast(accumulator.dtype)
        at = substitute(op.at, self.position)
        if not self._varies(at):
            term = self._masked(term, accumulator.identity(self.scalars, self.lanes))
        self.accumulate(op, at, term)

    def _scan(self, op: loop.Scan) -> None:
        accumulator, reducer = Accumulator.of(op), op.reducer
        term = self._get(op.operands[0], self.lanes).bitcast(accumulator.dtype)
        at = substitute(op.at, self.position)
        lanes, when = (self.lanes, self.in_use) if self._varies(at) else (1, ())
        load = loop.Load.make([op.buffer], [value_type(accumulator.dtype, lanes)], at=at, when=when)
        so_far = self.scalars.wrap(self.scalars.insert(load).result, accumulator.dtype)
        if lanes == self.lanes:
            running = carried = reducer.combine(so_far, term)
        else:
            neutral = term.like(reducer.neutral(term.dtype))
            partial = scan_lanes(self._masked(term, neutral), reducer, neutral)
            running = reducer.combine(so_far.spread(self.lanes), partial)
            carried = reducer.combine(so_far, lane(partial, self.lanes - 1))
        self.scalars.insert(loop.Store.make([carried.value, op.buffer], at=at, when=when))
        self.values[op.result] = running.value

    def merge_strided_accesses(self) -> None:
        """Merges strided accesses that together cover a run of memory, such as x, y and z."""
        for (kind, _, base), group in self.groups.items():
            count, first = len(group), min(group)
            if count == 1 or coefficient(base, LANE) != count or max(group) != first + count - 1:
                continue
            if names(base) & self.varying_names != {LANE}:
                continue
            at = substitute(base, {LANE: 0}) + first + loop.LANE
            when = () if self.remaining is None else (self.remaining * count - 1 - loop.LANE,)
            (self._merge_loads if kind is loop.Load else self._merge_stores)(group, at, when)

    def _merge_loads(
        self, group: dict[int, list[loop.Access]], at: Index, when: Conditions
    ) -> None:
        earliest = next(iter(group.values()))[0]
        scalars = ScalarBuilder(self.scalars.block, before=earliest)
        type_ = value_type(loop.element_of(earliest.buffer), self.lanes * len(group))
        run = scalars.wrap(
            scalars.insert(loop.Load.make([earliest.buffer], [type_], at=at, when=when)).result
        )
        picks = (range(start, run.lanes, len(group)) for start in range(len(group)))
        values = [shuffle(run, run, each).value for each in picks]
        for offset, value in zip(sorted(group), values, strict=True):
            for load in group[offset]:
                Rewriter.replace_op(load, [], [value])

    def _merge_stores(
        self, group: dict[int, list[loop.Access]], at: Index, when: Conditions
    ) -> None:
        stores = [group[offset][-1] for offset in sorted(group)]
        merged = interleave([self.scalars.wrap(store.operands[0]) for store in stores])
        store = self.scalars.insert(stores[0].clone())
        store.operands, store.at, store.when = [merged.value, store.buffer], at, when
        for each in group.values():
            for old in each:
                Rewriter.erase_op(old)
