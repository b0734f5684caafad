"""Takes the steps of an independent loop in lockstep, one in each lane, though each has a while.

    for i in range(n):              for first in range(0, n, lanes):
        z = x[i]                        z, active = x[first:][:lanes], all lanes
        while f(z):         -->         while any(active := active & f(z)):
            z = g(z)                        z = where(active, g(z), z)

Each step makes the same operations as it would alone. A scalar loop mostly waits for its last
result, so a step of a few registers takes little longer, even where only one lane is active.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from xdsl.dialects import arith, memref
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import walk
from fusec.dialects import loop
from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.index import ceildiv, coefficient, names, variable
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type, where
from fusec.dialects.target import Target
from fusec.lowering.loop_nests import name_value
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.vector_body import LANE, VectorBody
from fusec.transforms.patterns import Refusal

REGISTERS = 2
"""The registers that each value takes. The second's work fills the first's waiting."""
FEWEST_STEPS = 2 * REGISTERS
"""The fewest steps that, one at a time, take longer than those registers do."""
_DIVISIONS = arith.DivSIOp, arith.DivUIOp, arith.RemSIOp, arith.RemUIOp


def _is_forwarded(local: SSAValue) -> bool:
    """Returns whether a local only passes values between ops of one block, within one run of it."""
    users = {use.operation for use in local.uses}
    block, *others = {op.parent for op in users}
    first = None if others or block is None else next(op for op in block.ops if op in users)
    return isinstance(first, loop.Store) and not first.when


class _Lockstep(VectorBody):
    def __init__(self, old: loop.For, new: loop.For, lanes: int, own: Collection[SSAValue]) -> None:
        first = new.var * lanes
        super().__init__(ScalarBuilder(new.body), lanes, old.stop - first, lambda *_: None, {})
        self.position = {old.var.text: first + loop.LANE}
        self.active = self._holds(self.in_use)
        """The lanes whose steps run the ops at hand. There is always at least one."""
        self.forwarded = dict[SSAValue, SSAValue]()
        self.registers = {
            x: None if _is_forwarded(x) else Register(self._zeros(x)) for x in own if x.first_use
        }
        self.loops = 0

    def _zeros(self, buffer: SSAValue) -> Scalar:
        return self.scalars.constant(0, loop.element_of(buffer), self.lanes)

    def _holds(self, when: Conditions) -> Scalar:
        holds = loop.Holds.make((), [value_type(BOOL, self.lanes)], when=when)
        return self.scalars.wrap(self.scalars.insert(holds).result)

    def _here(self, value: Scalar) -> Scalar:
        return self.scalars.wrap(value.value)

    def _activate(self, active: Scalar) -> None:
        self.active = self._here(active)
        margin = where(self.active, self.scalars.constant(0, I64, self.lanes), -1)
        self.in_use = (name_value(margin, f"active.{len(self.varying_names)}"),)
        self.varying_names.update(names(self.in_use[0]))

    @contextmanager
    def _inside(self, op: loop.Scope) -> Iterator[None]:
        outer = self.scalars, self.active, self.in_use
        self.scalars = ScalarBuilder(self.scalars.insert(op).body)
        yield
        self.scalars, self.active, self.in_use = outer

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.scalars.location = op.location
            if isinstance(op, loop.While):
                self._while(op)
            elif isinstance(op, loop.If):
                self._if(op)
            elif isinstance(op, loop.For):
                self._for(op)
            elif isinstance(op, loop.Load | loop.Store) and op.buffer in self.registers:
                self._local(op)
            elif not isinstance(op, loop.Else | loop.Condition):
                self._check(op)
                self._copy_op(op)
            elif isinstance(op, loop.Condition):
                active = self._here(self.active) & self._get(op.operands[0], self.lanes)
                self.scalars.insert(loop.Condition.make([active.value]))
                self._activate(active)

    def _check(self, op: Operation) -> None:
        if isinstance(op, loop.Nest | loop.Swap | memref.AllocaOp):
            raise Refusal("a step works on arrays, or has a position from data")
        if isinstance(op, _DIVISIONS) and (self._get(op.rhs).integer or 0).bit_count() != 1:
            raise Refusal("a step divides integers")
        if isinstance(op, loop.Access) and self.loops:
            at = self._placed(op.at)
            if coefficient(at, LANE) not in (0, 1) or names(at) & self.varying_names - {LANE}:
                raise Refusal("its while loop would gather")

    def _local(self, op: loop.Load | loop.Store) -> None:
        register = self.registers[op.buffer]
        if op.when or op.at != 0:
            raise Refusal("a step works on arrays")
        if isinstance(op, loop.Load):
            value = register.get(self.scalars).value if register else self.forwarded[op.buffer]
            self.values[op.result] = value
        elif register is None:
            self.forwarded[op.buffer] = self._get(op.operands[0]).value
        else:
            new = self._get(op.operands[0], self.lanes)
            register.set(where(self._here(self.active), new, register.get(self.scalars)))

    def _while(self, op: loop.While) -> None:
        active = Register(self._here(self.active))
        self.loops += 1
        with self._inside(loop.While.make()):
            self._activate(active.get(self.scalars))
            self.block(op.body)
            active.set(self._here(self.active))
        self.loops -= 1

    def _for(self, op: loop.For) -> None:
        if self._varies(stop := self._placed(op.stop)) or op.step != 1:
            raise Refusal("the count of a loop in it differs between steps")
        with self._inside(loop.For.make(var=op.var, stop=stop, outlined=True)):
            self.block(op.body)

    def _if(self, op: loop.If) -> None:
        is_true = self._holds(tuple(map(self._placed, op.when)))
        for operand in op.operands:
            is_true &= self._get(operand, self.lanes)
        otherwise = [op.next_op] if isinstance(op.next_op, loop.Else) else []
        for arm, holds in zip([op, *otherwise], (is_true, ~is_true), strict=False):
            active = self._here(self.active) & holds
            with self._inside(loop.If.make([active.value], rare=op.rare)):
                self._activate(active)
                self.block(arm.body)


def run_in_lockstep(old: loop.For, own: Collection[SSAValue], target: Target) -> None:
    """Replaces an independent loop, given the locals of its steps, or else raises a Refusal."""
    lanes = REGISTERS * target.lanes(I64.bits)
    var = variable(f"{old.var}.group")
    new = loop.For.make((), (), old.location, var=var, stop=ceildiv(old.stop, lanes), outlined=True)
    try:
        _Lockstep(old, new, lanes, own).block(old.body)
    except Refusal:
        new.drop_all_references()
        raise
    Rewriter.replace_op(old, new)


def has_while(op: loop.For) -> bool:
    return any(isinstance(x, loop.While) for x in walk(op))
