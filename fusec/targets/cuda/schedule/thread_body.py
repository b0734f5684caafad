"""Copies a nest's body for several sites: first all the loads, and last all the stores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from fusec.dialects import loop, reducers
from fusec.dialects.index import Index, names, substitute
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.register import Register
from fusec.targets.cuda.schedule.groups import Group, pairwise
from fusec.targets.cuda.schedule.sweeps import Position, Site
from fusec.targets.cuda.schedule.thread_code import Element, ThreadCode, open_conditions

Target = tuple[loop.Combining, Index]
"""An op that combines values, and the address that it combines them at."""


class ThreadBody:
    """Emits copies of a nest's body. `carries` holds the accumulator of each scan."""

    def __init__(
        self, code: ThreadCode, nest: loop.Nest, group: Group, carries: Mapping[Target, Register]
    ) -> None:
        self.code = code
        self.nest = nest
        self.group = group
        self.carries = carries
        self.terms: dict[Target, list[Scalar]] = defaultdict(list)
        """The values that each reduction has yet to combine."""
        self.lanes: list[Position] = []
        """The position of each copy, with the indices that it has gathered."""
        self.stored: dict[Element, SSAValue] = {}
        self._flags: dict[tuple[loop.Flag, Index], list[Scalar]] = defaultdict(list)
        self._stores: list[tuple[list[SSAValue], list[Element]]] = []

    def start_loads(self, sites: Sequence[Site]) -> None:
        """Emits the loads that need nothing else of the body, unless they have been emitted."""
        for load in self._early_loads():
            for site in sites:
                self.code.load(self._elements(load, site.lanes))

    def emit(self, sites: Sequence[Site], writer: Conditions = ()) -> None:
        """Emits the body for each site. Only threads for which `writer` holds store anything."""
        self.start_loads(sites)
        for site in sites:
            lanes = [dict(lane) for lane in site.lanes]
            self.lanes += lanes
            values: dict[SSAValue, Sequence[SSAValue]] = {}
            for op in self.nest.body.ops:
                self.code.scalars.location = op.location
                operands = [values.get(x, [x] * len(lanes)) for x in op.operands]
                if results := self._copy(op, operands, Site(lanes, site.mask), writer):
                    values[op.results[0]] = results
        for stored, elements in self._stores:
            self.code.store(stored, elements)
        for (op, at), flags in self._flags.items():
            raised = pairwise(flags, reducers.OR).value
            self.code.scalars.insert(loop.Flag.make([raised, op.buffer], at=at))

    def _elements(self, op: loop.Access, lanes: Sequence[Position]) -> list[Element]:
        conditions = zip(lanes, self.code.by_lane(op.when, lanes), strict=True)
        return [(op.buffer, substitute(op.at, lane), when) for lane, when in conditions]

    def _early_loads(self) -> list[loop.Load]:
        """Returns the loads that depend on nothing in the body, and so can be hoisted."""
        found, gathered, written = [], set(), set()
        for op in self.nest.body.ops:
            if isinstance(op, loop.Let):
                gathered.add(op.var.text)
            elif isinstance(op, loop.Store):
                written.add(op.buffer)
            elif isinstance(op, loop.Load):
                is_gathered = any(names(each) & gathered for each in op.expressions())
                if op.buffer not in written and not is_gathered:
                    found.append(op)
        return found

    def _copy(
        self, op: Operation, operands: list[Sequence[SSAValue]], site: Site, writer: Conditions
    ) -> Sequence[SSAValue]:
        """Emits the op for each lane of the site, and returns its result in each."""
        code, lanes = self.code, site.lanes
        match op:
            case loop.Load():
                return code.load(self._elements(op, lanes))
            case loop.Store() if op.adds:
                for x, (buffer, at, when) in zip(
                    operands[0], self._elements(op, lanes), strict=True
                ):
                    when = open_conditions(*when, *site.mask, *writer)
                    code.scalars.insert(loop.Store.make([x, buffer], at=at, when=when, adds=True))
            case loop.Store():
                elements = self._elements(op, lanes)
                self.stored.update(zip(elements, operands[0], strict=True))
                code.memory.update(zip(elements, operands[0], strict=True))
                mask = (*site.mask, *writer)
                masked = [(b, at, open_conditions(*when, *mask)) for b, at, when in elements]
                self._stores.append((list(operands[0]), masked))
            case loop.Flag():
                raised = defaultdict(list)
                for value, (_, at, when) in zip(
                    operands[0], self._elements(op, lanes), strict=True
                ):
                    raised[at, open_conditions(*when, *site.mask)].append(code.scalars.wrap(value))
                for (at, when), flags in raised.items():
                    flag = pairwise(flags, reducers.OR)
                    self._flags[op, at].append(flag & code.holds(when) if when else flag)
            case loop.Reduce():
                for target, terms in self._terms(op, operands[0], site).items():
                    self.terms[target].append(self._masked(op, pairwise(terms, op.reducer), site))
            case loop.Scan():
                return self._scan(op, operands[0], site)
            case loop.Let():
                for lane, value in zip(lanes, operands[0], strict=True):
                    lane[op.var.text] = code.let(value)
            case loop.Position():
                return [code.compute(op, (), at=substitute(op.at, lane)) for lane in lanes]
            case loop.Holds():
                return [code.holds(when).value for when in code.by_lane(op.when, lanes)]
            case _:
                return [code.compute(op, [x[n] for x in operands]) for n in range(len(lanes))]
        return ()

    def _terms(
        self, op: loop.Combining, values: Sequence[SSAValue], site: Site
    ) -> dict[Target, list[Scalar]]:
        found: dict[Target, list[Scalar]] = defaultdict(list)
        for lane, value in zip(site.lanes, values, strict=True):
            term = self.code.scalars.wrap(value, Accumulator.of(op).dtype)
            found[op, substitute(op.at, lane)].append(term)
        return found

    def _masked(self, op: loop.Combining, term: Scalar, site: Site) -> Scalar:
        return self.code.masked(site.mask, term, self.code.neutral(op.reducer, term))

    def _scan(self, op: loop.Scan, values: Sequence[SSAValue], site: Site) -> list[SSAValue]:
        results: list[Scalar] = []
        for target, terms in self._terms(op, values, site).items():
            carry, terms = self.carries[target], [self._masked(op, term, site) for term in terms]
            running, total = self.group.scan(
                self.code, terms, op.reducer, carry.get(self.code.scalars)
            )
            carry.set(total)
            results += running
        return [result.value for result in results]
