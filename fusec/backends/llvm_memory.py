"""Loads and stores, as the instructions that suit how their addresses step from lane to lane."""

from contextlib import AbstractContextManager, nullcontext

from llvmlite import ir

from fusec.backends.llvm_values import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    element_type,
    with_lanes,
    zeros,
)
from fusec.dialects import loop
from fusec.dialects.dtypes import BOOL
from fusec.dialects.index import Index
from fusec.lowering.cpu.machine import CACHE_LINE

LONGEST_SHUFFLED_STEP = 4
_ZERO_BYTES = 4096


class MemoryAccess:
    def __init__(self, builder: Builder, op: loop.Access, buffer: ir.Value, lanes: int) -> None:
        self.builder = builder
        self.op = op
        self.buffer = buffer
        self.lanes = lanes
        self.dtype = loop.element_of(op.buffer)
        self.element = I8 if self.dtype is BOOL else element_type(self.dtype)
        self.type = with_lanes(self.element, lanes)
        self.step = 0 if lanes == 1 else builder.lane_step(op.at)
        # A load that no lane wants reads zeros from elsewhere. That needs no branch, and a masked
        # load is very slow where its memory is not mapped.
        is_run = isinstance(op, loop.Load) and (self.step == 0 or self._has_short_step())
        uniform = [c for c in op.when if is_run and (lanes == 1 or builder.lane_step(c) == 0)]
        self.is_wanted = builder.holds(tuple(uniform), 1)
        self.mask = builder.holds(tuple(c for c in op.when if c not in uniform), lanes)

    def _has_short_step(self) -> bool:
        return isinstance(self.step, int) and 0 < abs(self.step) <= LONGEST_SHUFFLED_STEP

    def address(self, shift: Index = 0) -> ir.Value:
        offset = self.builder.index(self.op.at + shift)
        address = self.builder.gep(self.buffer, [offset], source_etype=self.element)
        return address if self.is_wanted is None else self._or_zeros(self.is_wanted, address)

    def _addresses(self) -> ir.Value:
        builder = self.builder
        offsets = builder.index(self.op.at * self.dtype.numpy.itemsize, self.lanes)
        start = builder.spread(builder.ptrtoint(self.buffer, I64), self.lanes)
        return builder.inttoptr(builder.add(start, offsets), with_lanes(POINTER, self.lanes))

    @property
    def _active(self) -> ir.Value:
        return self.builder.spread(I1(1), self.lanes) if self.mask is None else self.mask

    def _if_active(self) -> AbstractContextManager[object]:
        return nullcontext() if self.mask is None else self.builder.if_then(self.mask)

    def _run(self) -> tuple[ir.Value, list[int], ir.Value | None] | None:
        """For a short step: the run of memory that it spans, each lane's place, and a mask."""
        step = self.step
        if not isinstance(step, int) or not self._has_short_step():
            return None
        lowest = min(0, step * (self.lanes - 1))
        places = [step * lane - lowest for lane in range(self.lanes)]
        mask = None if self.mask is None and abs(step) == 1 else self._placed(self._active, places)
        return self.address(lowest), places, mask

    def _placed(self, value: ir.Value, places: list[int]) -> ir.Value:
        """The lanes moved to their places in the run, with zeros between."""
        if self.step == 1:
            return value
        lane_at = {place: lane for lane, place in enumerate(places)}
        length = self.lanes * abs(places[1] - places[0])
        picks = [lane_at.get(place, self.lanes) for place in range(length)]
        return self.builder.shuffle(value, zeros(value.type), picks)

    def load(self) -> ir.Value:
        builder = self.builder
        if self.step == 0:
            value = builder.spread(self._load_one(), self.lanes)
        elif run := self._run():
            start, places, mask = run
            if mask is None:
                value = builder.load(start, typ=self.type, align=1)
            else:
                value = self._masked_load("load", start, mask)
            if self.step != 1:
                value = builder.shuffle(value, value, places)
        elif self.mask is None and self.step is not None:
            value = zeros(self.type)
            for lane in range(self.lanes):
                one = builder.load(self.address(self.step * lane), typ=self.element, align=1)
                value = builder.insert_element(value, one, I32(lane))
        else:
            value = self._masked_load("gather", self._addresses(), self._active)
        if self.dtype is BOOL:
            return builder.icmp_unsigned("!=", value, zeros(self.type))
        return value

    def _masked_load(self, kind: str, address: ir.Value, mask: ir.Value) -> ir.Value:
        type_ = with_lanes(self.element, mask.type.count)
        overloads = [type_, address.type]
        return self.builder.intrinsic(
            f"masked.{kind}", overloads, type_, address, mask, zeros(type_)
        )

    def _load_one(self) -> ir.Value:
        address = self.address()
        if self.mask is not None:
            address = self._or_zeros(self.builder.any_lane(self.mask), address)
        return self.builder.load(address, typ=self.element, align=1)

    def _or_zeros(self, is_wanted: ir.Value, address: ir.Value) -> ir.Value:
        module = self.builder.module
        if "zeros" not in module.globals:
            block = ir.GlobalVariable(module, ir.ArrayType(I8, _ZERO_BYTES), "zeros")
            block.initializer, block.linkage = ir.Constant(block.value_type, None), "internal"
        return self.builder.select(is_wanted, address, module.globals["zeros"])

    def store(self, value: ir.Value) -> None:
        builder = self.builder
        if self.dtype is BOOL:
            value = builder.zext(value, self.type)
        if self.lanes == 1:
            with self._if_active():
                builder.store(value, self.address(), align=1)
        elif run := self._run():
            start, places, mask = run
            if mask is None:
                self._store_whole(self._placed(value, places), start)
            else:
                self._masked_store("store", self._placed(value, places), start, mask)
        else:
            self._masked_store("scatter", value, self._addresses(), self._active)

    def _masked_store(self, kind: str, value: ir.Value, address: ir.Value, mask: ir.Value) -> None:
        overloads = [value.type, address.type]
        self.builder.intrinsic(f"masked.{kind}", overloads, VOID, value, address, mask)

    def _store_whole(self, value: ir.Value, address: ir.Value) -> None:
        builder = self.builder
        assert isinstance(self.op, loop.Store)
        if self.op.stream == 0 or self.lanes * self.dtype.numpy.itemsize % CACHE_LINE:
            builder.store(value, address, align=1)
            return
        offset = builder.and_(builder.ptrtoint(address, I64), I64(CACHE_LINE - 1))
        wanted = builder.icmp_signed("!=", builder.index(self.op.stream), I64(0))
        streams = builder.and_(wanted, builder.icmp_signed("==", offset, I64(0)))
        with builder.if_else(streams) as (then, otherwise):
            with then:
                store = builder.store(value, address, align=CACHE_LINE)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with otherwise:
                builder.store(value, address, align=1)

    def flag(self, condition: ir.Value) -> None:
        builder = self.builder
        raised = condition if self.mask is None else builder.and_(condition, self.mask)
        with builder.if_then(builder.any_lane(raised), likely=False):
            builder.store(I8(1), self.address(), align=1)

    def prefetch(self) -> None:
        assert isinstance(self.op, loop.Prefetch)
        write, locality, data = (
            I32(int(self.op.write)),
            I32(4 - min(max(self.op.level, 1), 3)),
            I32(1),
        )
        with self._if_active():
            self.builder.intrinsic(
                "prefetch", [POINTER], VOID, self.address(), write, locality, data
            )
