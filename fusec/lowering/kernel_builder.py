"""Builds the kernel for one nest, with a `loop.nest` for each of its loop bodies."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import BOOL, F64, I64, U64, DType
from fusec.dialects.function import estimate
from fusec.dialects.graph.accumulations import AnyOf, PartialSums, ScatterAdd
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.blockwise import Bounded
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Indexing
from fusec.dialects.graph.reductions import Reduction, Scan, Sum
from fusec.dialects.graph.scalar_calls import CallScalar
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.index import Expr, Index, Indices, dot, product, variable
from fusec.dialects.ranges import Conditions, simplify
from fusec.dialects.scalar import Scalar, ScalarBuilder, where
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.fusion.engine.elements import ElementWalker
from fusec.fusion.engine.loop_bodies import LoopBodies, LoopBody, is_forwardable, planned_together
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.stages import DelinearisedIndex, Stage
from fusec.fusion.engine.staging import Staging
from fusec.fusion.engine.sweeps import find_sweeps
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.loop_nests import iteration_number

Places = dict[Stage | Operation, Indices]
"""Indices that override where a stage writes, or where a slice of one element reads."""


class _Local:
    """The part of a tensor that one point of the grid touches."""

    def __init__(
        self, tensor: SSAValue, coordinates: Mapping[DelinearisedIndex, Index], strides: Indices
    ) -> None:
        self.loops = coordinates
        # Removing the most significant coordinate first leaves the lower ones where they were.
        self.coordinates = sorted(coordinates, key=lambda coordinate: -estimate(coordinate.unit))
        shape = list(spec_of(tensor).shape)
        for coordinate in self.coordinates:
            shape[coordinate.axis] = shape[coordinate.axis] // coordinate.base
        order = sorted(range(len(shape)), key=lambda axis: -estimate(strides[axis]))
        self.strides = dense_strides(tuple(shape), order)
        self.size = product(shape)

    def address(self, index: Indices) -> Index:
        inside = list(index)
        # A loop of the grid drops out only as its own coordinate: a skewed read has it twice.
        for coordinate, position in self.loops.items():
            inside[coordinate.axis] -= coordinate.unit * position
        for axis, unit, base in self.coordinates:
            inside[axis] = inside[axis] // (unit * base) * unit + inside[axis] % unit
        return dot(inside, self.strides)


class KernelBuilder:
    def __init__(
        self,
        symbol: str,
        nest: Nest,
        staging: Staging,
        in_memory: Collection[SSAValue],
        places: Places,
    ) -> None:
        self.places = places
        self.kernel = loop.new_kernel(symbol)
        self.kernel.location = nest.main.op.location
        self.buffers: dict[SSAValue | Indexing, SSAValue] = {}
        """The tensor for each argument, or the gather whose failure it reports."""
        self.inlined = staging.inlined
        self.layouts = staging.layouts
        nest, self.sweeps = find_sweeps(nest, in_memory)
        self.sweep_of = {stage: sweep for sweep in self.sweeps for stage in sweep.loops}
        self.loop_bodies = LoopBodies(nest, self._may_share)
        self.kernel.grid = loop.pairs(self.loop_bodies.grid)
        self.locals: dict[SSAValue, tuple[SSAValue, _Local]] = {}
        self.in_memory = in_memory
        self._place_roots(nest, in_memory)
        for number, body in enumerate(self.loop_bodies.bodies):
            _BodyBuilder(self, body, f"g{number}").build()

    def _may_share(self, stages: list[Stage]) -> bool:
        return planned_together(stages) and len({*map(self.sweep_of.get, stages)}) == 1

    def _place_roots(self, nest: Nest, in_memory: Collection[SSAValue]) -> None:
        """Gives a local to each root that a later loop body reads.

        If its plan is `local`, that is so even if it goes to memory, where it can then be streamed.
        """
        body_of = self.loop_bodies.body_of
        read_later = {
            dependency.earlier.tensor
            for stage in nest.stages
            for dependency in stage.dependencies
            if body_of.get(dependency.before) is not body_of[stage]
        }
        for stage in nest.stages:
            for root in stage.op.results:
                if root in self.locals:
                    continue
                if root not in read_later and (root in in_memory or is_forwardable(stage)):
                    continue
                if root in in_memory and not (stage.plan.local and is_forwardable(stage)):
                    continue
                assert stage.write is not None
                names = self.loop_bodies.names[stage]
                coordinates = {
                    stage.write.coordinates[axis[stage]]: variable(names[axis[stage]])
                    for axis in nest.outer
                }
                part = _Local(root, coordinates, self.layouts[root])
                self.locals[root] = self.local(part.size, spec_of(root).dtype), part

    def local(self, size: Index, dtype: DType) -> SSAValue:
        op = loop.Local.make((), [loop.buffer_type(dtype)], self.kernel.location, size=size)
        self.kernel.body.add_op(op)
        return op.result

    def argument(self, wanted: SSAValue | Indexing) -> SSAValue:
        if wanted not in self.buffers:
            dtype = BOOL if isinstance(wanted, Indexing) else spec_of(wanted).dtype
            self.buffers[wanted] = loop.add_buffer(self.kernel.body, dtype)
        return self.buffers[wanted]

    def locate(self, tensor: SSAValue, index: Indices) -> tuple[SSAValue, Index]:
        if tensor not in self.locals:
            return self.argument(tensor), dot(index, self.layouts[tensor])
        buffer, part = self.locals[tensor]
        return buffer, part.address(index)


class _BodyBuilder(ElementWalker[Scalar]):
    def __init__(self, owner: KernelBuilder, body: LoopBody, prefix: str) -> None:
        super().__init__(owner.inlined, dict(body.loops), prefix)
        self.owner = owner
        self.body = body
        self.nest = loop.Nest.make(
            location=body.stages[0].op.location, loops=loop.pairs(dict(body.loops))
        )
        self.sweep = owner.sweep_of.get(first := body.stages[0])
        if self.sweep:
            self.nest.sweep = owner.sweeps.index(self.sweep)
            self.nest.swept = variable(owner.loop_bodies.names[first][self.sweep.loops[first]])
        self.scalars = ScalarBuilder(self.nest.body)
        self.forwarded: dict[tuple[SSAValue, Indices], Scalar] = {}

    def build(self) -> None:
        for stage in self.body.stages:
            self.scalars.location = stage.op.location
            self._emit_stage(stage)
        self.owner.kernel.body.add_op(self.nest)

    def _emit_stage(self, stage: Stage) -> None:
        op, source, write = stage.op, stage.source, stage.write
        assert isinstance(op, GraphOp) and source and write and write.index is not None
        index = self.owner.loop_bodies.rename(stage, stage.index)
        written = self.owner.places.get(stage) or self.owner.loop_bodies.rename(stage, write.index)
        if source.owner is not op:
            value = self.element(source, index)
        elif isinstance(op, Reduction):
            value = self.number(op.reducer.identity(op.spec.dtype), op.spec.dtype)
        else:
            value = self.compute(op, index)

        online = {"online": True} if self.sweep and op in self.sweep.online else {}
        if isinstance(op, AnyOf):
            self._access(loop.Flag, value, write.tensor, written)
            return
        if isinstance(op, PartialSums):
            kind = Accumulator(reducers.ADD, value.dtype).params | {"spread": op.slots}
            if stage.reduced:
                self._access(loop.Reduce, value, write.tensor, written, **kind)
            else:
                self._access(loop.Store, value, write.tensor, written)
            return
        if isinstance(op, Contract):
            kind = Accumulator(reducers.ADD, value.dtype).params | online
            kind |= {"lanes": op.lanes, "dot": op.dot}
            kind |= {"needed": (written[-1] - written[-2],) if op.upper else ()}
            self._access(loop.Reduce, value, write.tensor, written, **kind)
            return
        if isinstance(op, ScatterAdd | AssignAt):
            self._scatter(op, stage, value, index)
            return
        if isinstance(op, Reduction) and stage.reduced:
            kind = Accumulator(op.reducer, value.dtype, isinstance(op, Sum) and op.plain).params
            kind |= {"contracts": isinstance(op, Sum) and op.contracts} | online
            self._access(
                loop.Reduce, value.cast(value.dtype.working), write.tensor, written, **kind
            )
            return
        if isinstance(op, Reduction) and op.reducer is reducers.ADD:
            # A sum starts from +0.0, even that of one element.
            value = (value.cast(value.dtype.working) + 0).cast(value.dtype)
        if isinstance(op, Scan) and stage.scanned is not None:
            value = self._scan(op, value, self.owner.loop_bodies.names[stage][stage.scanned])
        if op.results and is_forwardable(stage):
            self.forwarded[write.tensor, written] = value
        if write.tensor in self.owner.locals:
            self._access(loop.Store, value, write.tensor, written)
        if write.tensor in self.owner.in_memory or not op.results:
            at = simplify(dot(written, self.owner.layouts[write.tensor]), self.extents)
            self.scalars.insert(
                loop.Store.make([value.value, self.owner.argument(write.tensor)], at=at)
            )

    def _access(
        self,
        op_class: type[loop.Access],
        value: Scalar,
        tensor: SSAValue,
        index: Indices,
        **params: Any,
    ) -> None:
        buffer, at = self.owner.locate(tensor, index)
        at = simplify(at, self.extents)
        self.scalars.insert(op_class.make([value.value, buffer], at=at, **params))

    def _scatter(
        self, op: ScatterAdd | AssignAt, stage: Stage, value: Scalar, index: Indices
    ) -> None:
        assert stage.write is not None
        tensor, place = stage.write.tensor, self.scattered(op, index)
        reducer = op.reducer if isinstance(op, ScatterAdd) else op.reducer(value.dtype)
        if reducer is not None:
            old, working = self.load(tensor, place, ()), value.dtype.working
            combined = reducer.combine(old.cast(working), value.cast(working))
            value = combined.cast(value.dtype).cast(old.dtype)
        self._access(loop.Store, value, tensor, place)
        if stage.scanned is not None:
            self.nest.serial = variable(self.owner.loop_bodies.names[stage][stage.scanned])

    def _scan(self, op: Scan, value: Scalar, along: str) -> Scalar:
        """Emits a scan. Its accumulators live in a local, which a nest of its own first fills."""
        grid = self.owner.loop_bodies.grid
        others = {name: extent for name, extent in self.body.loops if name != along}
        inner = {name: extent for name, extent in others.items() if name not in grid}
        at = iteration_number(inner)
        is_float_sum = value.dtype.is_float and op.reducer is reducers.ADD
        dtype = F64 if is_float_sum else value.dtype.working
        accumulators = self.owner.local(product(inner.values()), dtype)

        setup = loop.Nest.make(location=op.location, loops=loop.pairs(others))
        scalars = ScalarBuilder(setup.body)
        start = scalars.constant(op.reducer.neutral(dtype), dtype)
        scalars.insert(loop.Store.make([start.value, accumulators], at=at))
        self.owner.kernel.body.add_op(setup)

        operands = [value.cast(dtype).value, accumulators]
        scan = loop.Scan.make(
            operands, [dtype.scalar_type], at=at, **Accumulator(op.reducer, dtype).params
        )
        running = self.scalars.wrap(self.scalars.insert(scan).result, dtype)
        return running.cast(value.dtype.working).cast(value.dtype)

    def compute(self, op: GraphOp, index: Indices, when: Conditions = ()) -> Scalar:
        if op in self.owner.places:
            return self.load(op.operands[0], self.owner.places[op], when)
        if isinstance(op, Bounded):
            self._state_bounds(op, index, when)
            return self.element(op.operands[0], index, when)
        if isinstance(op, CallScalar):
            operands = [self._broadcast_element(x, index, when) for x in op.operands]
            return self.apply(op, [self._holds(when), *operands])
        return super().compute(op, index, when)

    def _holds(self, when: Conditions) -> Scalar:
        holds = self.scalars.insert(loop.Holds.make((), [BOOL.scalar_type], when=when))
        return self.scalars.wrap(holds.result)

    def _state_bounds(self, op: Bounded, index: Indices, when: Conditions) -> None:
        sweep, swept = self.sweep, self.nest.swept
        if sweep and sweep.bounded is op and swept is not None and index[-1] == swept and not when:
            bounds = (self._broadcast_element(x, index, when) for x in op.operands[1:])
            self.scalars.insert(loop.Bounds.make([each.value for each in bounds]))

    def load(self, tensor: SSAValue, index: Indices, when: Conditions) -> Scalar:
        if (tensor, index) in self.forwarded:
            return self.forwarded[tensor, index]
        dtype = spec_of(tensor).dtype
        buffer, at = self.owner.locate(tensor, index)
        load = loop.Load.make(
            [buffer], [dtype.scalar_type], at=simplify(at, self.extents), when=when
        )
        return self.scalars.wrap(self.scalars.insert(load).result, dtype)

    def number(self, value: Index | float, dtype: DType) -> Scalar:
        if not isinstance(value, Expr):
            return self.scalars.constant(value, dtype)
        position = self.scalars.insert(loop.Position.make((), [I64.scalar_type], at=value))
        return self.scalars.wrap(position.result).cast(dtype)

    def apply(self, op: Elementwise | Contract, operands: Sequence[Scalar]) -> Scalar:
        self.scalars.location = op.location
        return op.scalar(*operands)

    def choose(self, conditions: Conditions, if_true: Scalar, if_false: Scalar) -> Scalar:
        load = if_true.value.owner
        if isinstance(load, loop.Load) and {*conditions} <= {*load.when} and if_false.is_zero:
            return if_true  # It gives 0 there already.
        return where(self._holds(conditions), if_true, if_false)

    def bind(self, op: Indexing, name: str, position: Scalar, when: Conditions) -> None:
        size = self.number(self.extents[name], I64)
        signed = position.cast(I64)
        if op.is_checked or isinstance(op, AssignAt):
            if position.dtype.kind == "i":
                signed = where(signed < 0, signed + size, signed)
            is_outside = signed.bitcast(U64) >= size.bitcast(U64)
            if op.is_checked:
                flag = self.owner.argument(op)
                self.scalars.insert(loop.Flag.make([is_outside.value, flag], at=0, when=when))
            # With a predicted branch, the address need not wait for the comparison.
            safe = where(is_outside, 0, signed, rare=isinstance(op, AssignAt | ScatterAdd))
        else:
            safe = signed.maximum(0).minimum(size - 1)
        self.scalars.insert(
            loop.Let.make([safe.value], var=variable(name), extent=self.extents[name])
        )
