"""Runs control flow in Python: the `scf` ops, and the ops that join sizes and tensors to them.

The reference evaluator and the numba target's executor both build on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.control import known_value
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import control
from fusec.dialects.index import Index, evaluate


class Interpreter(ABC):
    """A scalar is a Python number, and a tensor is a NumPy array."""

    def __init__(self, values: dict[SSAValue, Any], sizes: Mapping[str, int] = {}) -> None:
        self.values = values
        self.sizes = dict(sizes)
        """The sizes that have been bound so far."""

    @abstractmethod
    def run(self, ops: Iterable[Operation]) -> None:
        """Runs the ops, and adds their results to `values`."""

    def adopt(self, array: Array) -> Array:
        """Returns a tensor for a row-major array that nothing else refers to."""
        return array

    def size(self, index: Index) -> int:
        return evaluate(index, self.sizes)

    def run_block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Returns the operands of the block's terminator."""
        self.values.update(zip(block.args, arguments, strict=True))
        *ops, terminator = block.ops
        self.run(ops)
        return [self.values[x] for x in terminator.operands]

    def run_control(self, op: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        """Returns the results of an op of control flow."""
        match op:
            case scf.ForOp():
                states = operands[3:]
                for step in range(*operands[:3]):
                    states = self.run_block(op.body.block, [step, *states])
                return states
            case scf.WhileOp():
                while (passed := self.run_block(op.before_region.block, operands))[0]:
                    operands = self.run_block(op.after_region.block, passed[1:])
                return passed[1:]
            case scf.IfOp():
                region = op.true_region if operands[0] else op.false_region
                return self.run_block(region.block, []) if region.blocks else []
            case arith.ConstantOp():
                return [known_value(op.result)]
            case control.Size():
                return [self.size(op.value)]
            case control.Holds():
                return [self.size(op.constraint) >= 0]
            case control.Item():
                return [int(operands[0])]
            case control.Require():
                if self.size(op.constraint) < 0:
                    raise op.failure(self.sizes)
                return []
            case control.Bind():
                self.bind(op, operands)
                return []
            case control.BindShape():
                shape, _ = control.pattern_of(op.operands[0].type)
                self.bind(
                    op, [n for n, x in zip(operands[0].shape, shape, strict=True) if x is None]
                )
                return operands
            case control.ForgetShape():
                return operands
            case control.CallHost():
                return [*map(self.adopt, op.call(operands, self.sizes))]
        raise FusecError(f"{op.name} cannot be evaluated", op.location)

    def bind(self, op: control.ControlOp, values: Sequence[int]) -> None:
        """Gives values to the sizes that the op binds."""
        self.sizes.update(zip(op.binds(), values, strict=True))
