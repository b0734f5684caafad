"""Emits loads and stores as the instructions that suit their stride from lane to lane."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from fusec.costs import PAGE_BYTES
from fusec.dialects import loop
from fusec.dialects.dtypes import BOOL, F32, F64
from fusec.dialects.index import Index, maximum, minimum, names, round_up, substitute
from fusec.targets.cpu.emitter.indices import Builder
from fusec.targets.cpu.emitter.text import (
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
from fusec.targets.cpu.schedule.steps import LONGEST_SHUFFLED_STEP, likely_steps
from fusec.transforms.remarks import record_slow_path

_ZEROS = "@zeros = internal global [4096 x i8] zeroinitializer"
_UNALIGNED = ", align 1"


def _always_holds(condition: Index) -> bool:
    return isinstance(condition, int) and condition >= 0


class MemoryAccess:
    """Emits one access. `step` is the value that a symbolic stride has been found to have."""

    def __init__(
        self, builder: Builder, op: loop.Access, buffer: Value, lanes: int, step: int | None = None
    ) -> None:
        self.builder = builder
        self.op = op
        self.buffer = buffer
        self.lanes = lanes
        self.dtype = loop.element_of(op.buffer)
        self.target = builder.target
        self.has_mask_registers = self.target.has("mask-registers")
        moves = "masked-moves" if self.dtype.bits >= 32 else "narrow-masked-moves"
        self.has_masked_moves = self.target.has(moves)
        self.element = I8 if self.dtype is BOOL else element_type(self.dtype)
        self.type = with_lanes(self.element, lanes)
        self.step = 0 if lanes == 1 else step or builder.lane_step(op.at)
        # A load that no lane wants reads zeros from elsewhere. That needs no branch, and a masked
        # load is very slow where its memory is not mapped.
        is_run = isinstance(op, loop.Load) and (self.step == 0 or self._has_short_step())
        uniform = [c for c in op.when if is_run and (lanes == 1 or builder.lane_step(c) == 0)]
        self.is_wanted = builder.holds(tuple(uniform), 1)
        self.masking = tuple(c for c in op.when if c not in uniform and not _always_holds(c))
        self.mask = builder.holds(self.masking, lanes)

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

    def _run(self) -> tuple[Value, list[int]] | None:
        """Returns the start of the run that a short stride spans, and each lane's place in it."""
        step = self.step
        if not isinstance(step, int) or not self._has_short_step():
            return None
        lowest = min(0, step * (self.lanes - 1))
        return self.address(lowest), [step * lane - lowest for lane in range(self.lanes)]

    def _stretch(self) -> tuple[Index, Index] | None:
        """Returns the start and length of the active part of a run, if that is contiguous."""
        if not isinstance(self.step, int):
            return None
        start: Index = 0
        stop: Index = self.lanes
        for condition in self.masking:
            slope = self.builder.lane_step(condition)
            at_first = substitute(condition, {loop.LANE.text: 0})
            if slope == 1:
                start = maximum(start, -at_first)
            elif slope == -1:
                stop = minimum(stop, at_first + 1)
            elif slope == 0:
                stop = minimum(stop, (minimum(at_first, 0) + 1) * self.lanes)
            else:
                return None
        start = minimum(start, self.lanes)
        stop = maximum(stop, start)
        stride = abs(self.step)
        first = start if self.step > 0 else self.lanes - stop
        return first * stride, maximum((stop - start - 1) * stride + 1, 0)

    def _placed(self, value: Value, places: list[int]) -> Value:
        """Returns the lanes moved to their places in the run, with zeros between."""
        if self.step == 1:
            return value
        lane_at = {place: lane for lane, place in enumerate(places)}
        length = self.lanes * abs(places[1] - places[0])
        picks = [lane_at.get(place, self.lanes) for place in range(length)]
        return self.builder.shuffle(value, zeros(value.type), picks)

    def _element_at(self, start: Value, place: Index) -> Value:
        return self.builder.offset(start, self.element, self.builder.index(place))

    def _is_part(self, length: Index, whole: int) -> Value:
        return self.builder.compare("icmp slt", self.builder.index(length), I64(whole))

    def _copy(self, target: Value, source: Value, first: Index, length: Index) -> None:
        """Emits a `memcpy` in place of a masked move, for which LLVM would branch on every lane."""
        ends = (self._element_at(start, first) for start in (target, source))
        size = self.builder.index(length * self.dtype.numpy.itemsize)
        self.builder.intrinsic("memcpy", [POINTER, POINTER, I64], VOID, *ends, size, I1(0))

    def _copy_without_a_call(
        self, target: Value, source: Value, first: Index, length: Index, limit: int
    ) -> None:
        """Emits a move for each bit of a length below `limit`. A call would spill every vector."""
        builder = self.builder
        for size in (1 << bit for bit in range((limit - 1).bit_length())):
            place = first + length // (2 * size) * (2 * size)
            if not isinstance(length, int):
                bit = builder.binary("and", builder.index(length), I64(size))
                with builder.when(builder.compare("icmp ne", bit, I64(0))):
                    self._copy(target, source, place, size)
            elif length & size:
                self._copy(target, source, place, size)

    def load(self) -> Value:
        value = self._load_by_cases(likely_steps(self.step))
        if self.dtype is BOOL:
            return self.builder.compare("icmp ne", value, zeros(self.type))
        return value

    def _load_by_cases(self, steps: list[int]) -> Value:
        """Tests the stride against each of these. It never changes, so the branches predict."""
        if not steps or self.step is None:
            return self._load()
        builder, (first, *others) = self.builder, steps
        self.address()  # Outside the branches, LLVM advances it by an addition.
        return builder.either(
            builder.compare("icmp eq", builder.index(self.step), I64(first)),
            lambda: MemoryAccess(builder, self.op, self.buffer, self.lanes, first)._load(),
            lambda: self._load_by_cases(others),
        )

    def _load(self) -> Value:
        builder = self.builder
        if self.step == 0:
            value = builder.spread(self._load_one(), self.lanes)
            if self.mask is not None:
                value = builder.select(self.mask, value, zeros(self.type))
        elif run := self._run():
            value = self._load_whole(*run) if self.mask is None else self._load_part(*run)
        else:
            value = self._gather()
        return value

    def _gather(self) -> Value:
        self._record_slow_path("load")
        if self.mask is None and self.step is not None:
            return self._one_by_one(self.address(self.step * lane) for lane in range(self.lanes))
        if self.has_mask_registers:
            return self._masked_load("gather", self._addresses(), self._active)
        return self._one_by_one(self._each_address())

    def _record_slow_path(self, kind: str) -> None:
        cause = "its addresses are uneven or come from data"
        if self.step is not None:
            cause = f"its elements are {self.step if isinstance(self.step, int) else 'a row'} apart"
        if not likely_steps(self.step):
            record_slow_path(f"a {kind} takes each lane by itself, as {cause}")

    def _load_whole(self, start: Value, places: list[int]) -> Value:
        """Loads an unmasked run. It reads between the lanes, but nothing past the last."""
        builder, length = self.builder, max(places) + 1
        overlap = length - self.lanes
        last = builder.load(self.type, self._element_at(start, overlap), _UNALIGNED)
        if not overlap:
            return last if self.step == 1 else builder.shuffle(last, last, places)
        count = round_up(overlap, self.lanes)
        assert isinstance(count, int)
        rest = builder.load(with_lanes(self.element, count), start, _UNALIGNED)
        picks = [place if place < count else place - overlap + count for place in places]
        return builder.shuffle(rest, builder.resized(last, count), picks)

    def _load_part(self, start: Value, places: list[int]) -> Value:
        builder = self.builder
        is_plain = self.has_masked_moves and self.step == 1
        if is_plain or (stretch := self._stretch()) is None:
            mask = self._hidden(self._placed(self._active, places), self.masking)
            run = self._masked_load("load", start, mask)
        elif self.has_masked_moves:
            # LLVM may move the lanes of a mask apart one by one, so this one has no gaps.
            inside = loop.LANE - stretch[0]
            length = self.lanes * abs(places[1] - places[0])
            within = builder.holds(bounds := (inside, stretch[1] - 1 - inside), length)
            assert within is not None
            run = self._masked_load("load", start, self._hidden(within, bounds))
        else:
            return self._load_unmasked(start, places, *stretch)
        return run if self.step == 1 else builder.shuffle(run, run, places)

    def _hidden(self, mask: Value, conditions: Sequence[Index]) -> Value:
        """Returns a load's mask, which LLVM cannot see into if it could then go wrong.

        Where one condition rules out a whole register and another is unknown, LLVM 22 loads that
        register without a mask, unless the processor has mask registers.
        """
        builder, lanes, bits = self.builder, mask.type.lanes, self.dtype.bits
        deciding = [each for each in conditions if not _always_holds(each)]
        is_known = all(names(each) <= {loop.LANE.text} for each in deciding)
        is_safe = is_known or len(deciding) < 2 or lanes * bits <= self.target.vector_bits
        if is_safe or self.has_mask_registers or not self.has_masked_moves:
            return mask
        words = builder.cast("sext", mask, with_lanes(I64 if bits == 64 else I32, lanes))
        floats = with_lanes(element_type(F64 if bits == 64 else F32), lanes)
        fenced = builder.like_operands("arithmetic.fence", builder.cast("bitcast", words, floats))
        signs = builder.cast("bitcast", fenced, words.type)
        return builder.compare("icmp slt", signs, zeros(words.type))

    def _load_unmasked(self, start: Value, places: list[int], first: Index, length: Index) -> Value:
        """Loads part of a run on a processor that has no masked load.

        A run that lies in one page with an active element cannot fault, so it is loaded whole and
        then masked. Any other is copied to the stack, as is a part of known length.
        """
        builder, type_ = self.builder, with_lanes(self.element, max(places) + 1)
        source = cell = builder.alloca(type_)
        if isinstance(first, int) and isinstance(length, int):
            builder.store(zeros(type_), cell)
            # One copy would become a vector of that length. Unless that is a power of two, LLVM 22
            # may take the wrong elements when it joins two parts from the vector's middle.
            self._copy_without_a_call(cell, start, first, length, length + 1)
        else:
            source = self._or_zeros(
                builder.compare("icmp sgt", builder.index(length), I64(0)), start
            )
            offset = builder.binary(
                "and", builder.cast("ptrtoint", source, I64), I64(PAGE_BYTES - 1)
            )
            last_safe = I64(PAGE_BYTES - type_.lanes * self.dtype.numpy.itemsize)
            may_fault = builder.compare("icmp sgt", offset, last_safe)
            with builder.when(may_fault, is_rare=True):
                self._copy(cell, start, first, length)
            source = builder.select(may_fault, cell, source)
        run = builder.apply("freeze", type_, builder.load(type_, source, _UNALIGNED))
        value = run if self.step == 1 else builder.shuffle(run, run, places)
        return builder.select(self._active, value, zeros(self.type))

    def _one_by_one(self, addresses: Iterable[Value]) -> Value:
        value = zeros(self.type)
        for lane, address in enumerate(addresses):
            one = self.builder.load(self.element, address, _UNALIGNED)
            value = self.builder.with_lane(value, lane, one)
        return value

    def _each_address(self) -> Iterator[Value]:
        """Yields each lane's address through the stack, as a load costs less than an extract."""
        builder, addresses = self.builder, self._addresses()
        if self.mask is not None:
            addresses = self._or_zeros(self.mask, addresses)
        builder.store(addresses, cell := builder.alloca(addresses.type))
        for lane in range(self.lanes):
            place = builder.offset(cell, POINTER, I64(lane))
            yield builder.effect(POINTER, f"load volatile ptr, {place.text}")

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
        elsewhere = self.builder.spread(POINTER("@zeros"), address.type.lanes)
        return self.builder.select(is_wanted, address, elsewhere)

    def store(self, value: Value) -> None:
        builder = self.builder
        if self.dtype is BOOL:
            value = builder.cast("zext", value, self.type)
        if self.lanes == 1:
            with self._if_active():
                builder.store(value, self.address(), _UNALIGNED)
        elif self.step in (1, -1) and (run := self._run()):
            store = self._store_whole if self.mask is None else self._store_part
            store(self._placed(value, run[1]), run[0])
        elif self.has_mask_registers and (run := self._run()):
            mask = self._placed(self._active, run[1])
            self._masked_store("store", self._placed(value, run[1]), run[0], mask)
        else:
            self._scatter(value)

    def _scatter(self, value: Value) -> None:
        builder = self.builder
        self._record_slow_path("store")
        if self.step is not None and (count := self._leading_lanes()) is not None:
            for lane in range(count):
                one = builder.apply("extractelement", self.element, value, I32(lane))
                builder.store(one, self.address(self.step * lane), _UNALIGNED)
        else:
            self._masked_store("scatter", value, self._addresses(), self._active)

    def _leading_lanes(self) -> int | None:
        """Returns the number of active lanes, if they are a constant number of the first ones."""
        counts = [condition + loop.LANE + 1 for condition in self.masking]
        known = [count for count in counts if isinstance(count, int)]
        return max(min([*known, self.lanes]), 0) if known == counts else None

    def _store_part(self, run: Value, start: Value) -> None:
        builder, stretch = self.builder, self._stretch()
        is_fast = self.has_masked_moves and self.has_mask_registers
        count = self._leading_lanes() if self.step == 1 else None
        if count is not None and not is_fast:
            if count:
                builder.store(builder.resized(run, count), start, _UNALIGNED)
        elif is_fast or stretch is None:
            self._store_active(run, start)
        else:
            # An edge often fills its vector, and a plain store is then many times faster.
            for is_part in builder.both_ways(self._is_part(stretch[1], self.lanes)):
                if not is_part:
                    builder.store(run, start, _UNALIGNED)
                elif self.has_masked_moves:
                    self._store_active(run, start)
                else:
                    builder.store(run, cell := builder.alloca(run.type))
                    self._copy_without_a_call(start, cell, *stretch, self.lanes)

    def _store_active(self, run: Value, start: Value) -> None:
        mask = self._placed(self._active, [*range(self.lanes)][::-1])
        self._masked_store("store", run, start, mask)

    def _masked_store(self, kind: str, value: Value, address: Value, mask: Value) -> None:
        """Emits a masked store or scatter. LLVM must never learn that a lane of a store is active.

        Where it knows of exactly one, it makes a scalar store and forgets any narrowing that it
        had merged into the vector's. That writes the wide element, over its neighbours.
        """
        builder = self.builder
        if kind == "store":
            mask = builder.binary("and", mask, builder.unknown_trues(mask.type.lanes))
        builder.intrinsic(f"masked.{kind}", [value.type, address.type], VOID, value, address, mask)

    def _store_whole(self, value: Value, address: Value) -> None:
        builder, line_bytes = self.builder, self.target.line_bytes
        per_line = line_bytes // self.dtype.numpy.itemsize
        assert isinstance(self.op, loop.Store)
        if self.op.stream == 0 or self.lanes % per_line:
            builder.store(value, address, _UNALIGNED)
            return
        # A vector of an odd length would be taken apart lane by lane to cross the branch.
        lines = [
            (builder.shuffle(value, value, range(at, at + per_line)), self._element_at(address, at))
            for at in range(0, self.lanes, per_line)
        ]
        offset = builder.binary("and", builder.cast("ptrtoint", address, I64), I64(line_bytes - 1))
        wanted = builder.compare("icmp ne", builder.index(self.op.stream), I64(0))
        streams = builder.binary("and", wanted, builder.compare("icmp eq", offset, I64(0)))
        bypassing = f", align {line_bytes}, !nontemporal !{{i32 1}}"
        for does_stream in builder.both_ways(streams):
            for line, place in lines:
                builder.store(line, place, bypassing if does_stream else _UNALIGNED)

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
