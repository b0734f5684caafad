"""Loads and stores, as the instructions that suit how their addresses step from lane to lane."""

from contextlib import AbstractContextManager, nullcontext

from fusec.backends.llvm_indices import Builder
from fusec.backends.llvm_text import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Value,
    element_type,
    with_lanes,
    zeros,
)
from fusec.dialects import loop
from fusec.dialects.dtypes import BOOL
from fusec.dialects.index import Index
from fusec.lowering.cpu.machine import CACHE_LINE

LONGEST_SHUFFLED_STEP = 4
_ZEROS = "@zeros = internal global [4096 x i8] zeroinitializer"
_UNALIGNED = ", align 1"


class MemoryAccess:
    def __init__(self, builder: Builder, op: loop.Access, buffer: Value, lanes: int) -> None:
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

    def address(self, shift: Index = 0) -> Value:
        offset = self.builder.index(self.op.at + shift)
        address = self.builder.offset(self.buffer, self.element, offset)
        return address if self.is_wanted is None else self._or_zeros(self.is_wanted, address)

    def _addresses(self) -> Value:
        builder = self.builder
        offsets = builder.index(self.op.at * self.dtype.numpy.itemsize, self.lanes)
        start = builder.spread(builder.cast("ptrtoint", self.buffer, I64), self.lanes)
        addresses = builder.binary("add", start, offsets)
        return builder.cast("inttoptr", addresses, with_lanes(POINTER, self.lanes))

    @property
    def _active(self) -> Value:
        return self.builder.spread(I1(1), self.lanes) if self.mask is None else self.mask

    def _if_active(self) -> AbstractContextManager[object]:
        return nullcontext() if self.mask is None else self.builder.when(self.mask)

    def _run(self) -> tuple[Value, list[int], Value | None] | None:
        """For a short step: the run of memory that it spans, each lane's place, and a mask."""
        step = self.step
        if not isinstance(step, int) or not self._has_short_step():
            return None
        lowest = min(0, step * (self.lanes - 1))
        places = [step * lane - lowest for lane in range(self.lanes)]
        mask = None if self.mask is None and abs(step) == 1 else self._placed(self._active, places)
        return self.address(lowest), places, mask

    def _placed(self, value: Value, places: list[int]) -> Value:
        """The lanes moved to their places in the run, with zeros between."""
        if self.step == 1:
            return value
        lane_at = {place: lane for lane, place in enumerate(places)}
        length = self.lanes * abs(places[1] - places[0])
        picks = [lane_at.get(place, self.lanes) for place in range(length)]
        return self.builder.shuffle(value, zeros(value.type), picks)

    def load(self) -> Value:
        builder = self.builder
        if self.step == 0:
            value = builder.spread(self._load_one(), self.lanes)
        elif run := self._run():
            start, places, mask = run
            if mask is None:
                value = builder.load(self.type, start, _UNALIGNED)
            else:
                value = self._masked_load("load", start, mask)
            if self.step != 1:
                value = builder.shuffle(value, value, places)
        elif self.mask is None and self.step is not None:
            value = zeros(self.type)
            for lane in range(self.lanes):
                one = builder.load(self.element, self.address(self.step * lane), _UNALIGNED)
                value = builder.with_lane(value, lane, one)
        else:
            value = self._masked_load("gather", self._addresses(), self._active)
        if self.dtype is BOOL:
            return builder.compare("icmp ne", value, zeros(self.type))
        return value

    def _masked_load(self, kind: str, address: Value, mask: Value) -> Value:
        type_ = with_lanes(self.element, mask.type.lanes)
        overloads = [type_, address.type]
        return self.builder.intrinsic(
            f"masked.{kind}", overloads, type_, address, mask, zeros(type_)
        )

    def _load_one(self) -> Value:
        address = self.address()
        if self.mask is not None:
            address = self._or_zeros(self.builder.any_lane(self.mask), address)
        return self.builder.load(self.element, address, _UNALIGNED)

    def _or_zeros(self, is_wanted: Value, address: Value) -> Value:
        self.builder.module.globals["@zeros"] = _ZEROS
        return self.builder.select(is_wanted, address, POINTER("@zeros"))

    def store(self, value: Value) -> None:
        builder = self.builder
        if self.dtype is BOOL:
            value = builder.cast("zext", value, self.type)
        if self.lanes == 1:
            with self._if_active():
                builder.store(value, self.address(), _UNALIGNED)
        elif run := self._run():
            start, places, mask = run
            if mask is None:
                self._store_whole(self._placed(value, places), start)
            else:
                self._masked_store("store", self._placed(value, places), start, mask)
        else:
            self._masked_store("scatter", value, self._addresses(), self._active)

    def _masked_store(self, kind: str, value: Value, address: Value, mask: Value) -> None:
        overloads = [value.type, address.type]
        self.builder.intrinsic(f"masked.{kind}", overloads, VOID, value, address, mask)

    def _store_whole(self, value: Value, address: Value) -> None:
        builder = self.builder
        assert isinstance(self.op, loop.Store)
        if self.op.stream == 0 or self.lanes * self.dtype.numpy.itemsize % CACHE_LINE:
            builder.store(value, address, _UNALIGNED)
            return
        offset = builder.binary("and", builder.cast("ptrtoint", address, I64), I64(CACHE_LINE - 1))
        wanted = builder.compare("icmp ne", builder.index(self.op.stream), I64(0))
        streams = builder.binary("and", wanted, builder.compare("icmp eq", offset, I64(0)))
        bypassing = f", align {CACHE_LINE}, !nontemporal !{{i32 1}}"
        for does_stream in builder.both_ways(streams):
            builder.store(value, address, bypassing if does_stream else _UNALIGNED)

    def flag(self, condition: Value) -> None:
        builder = self.builder
        raised = condition if self.mask is None else builder.binary("and", condition, self.mask)
        with builder.when(builder.any_lane(raised), is_rare=True):
            builder.store(I8(1), self.address(), _UNALIGNED)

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
