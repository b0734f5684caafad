"""Values that an import needs, but that depend on a call's feeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, BlockArgument, Region, SSAValue

from fusec.dialects.dtypes import BOOL, I64, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.frontends.onnx.looping import evaluate_with_loops
from fusec.frontends.onnx.sizes import NeedsFeeds, Sizes
from fusec.frontends.onnx.statics import ancestors
from fusec.frontends.onnx.variant import Probe

LONGEST_SHAPE = 8


def is_like_shape(value: SSAValue) -> bool:
    spec = spec_of(value)
    is_short = isinstance(spec.size, int) and spec.size <= LONGEST_SHAPE
    return is_short and spec.rank <= 1 and not spec.dtype.is_float


@dataclass(frozen=True)
class Call:
    feeds: Mapping[str, Array]
    seed: Array
    """A random number, and the number of the run in its session."""
    computed: dict[int, Array] = field(default_factory=dict)
    """What each probe gives, which is kept when the import starts again."""


class Observations:
    def __init__(self, block: Block, names: Sequence[str], sizes: Sizes, call: Call | None) -> None:
        self.block, self.sizes, self._call = block, sizes, call
        self.pinned: dict[int, Array] = {}
        self.hidden: list[Probe | None] = []
        self.arguments = [] if call is None else [call.feeds[name] for name in names]
        self._seed: SSAValue | None = None

    @property
    def call(self) -> Call:
        if self._call is None:
            raise NeedsFeeds("what it does depends on the values of an input, or on chance")
        return self._call

    def _add_argument(self, spec: Spec, source: Probe | None, example: Array) -> SSAValue:
        self.hidden.append(source)
        self.arguments.append(example)
        return self.block.insert_arg(tensor_type(spec), len(self.block.args))

    def seed(self) -> SSAValue:
        self._seed = self._seed or self._add_argument(Spec((2,), I64), None, self.call.seed)
        return self._seed

    def _function_for(self, value: SSAValue) -> FuncOp:
        block = Block(arg_types=self.block.arg_types)
        copies: dict[SSAValue, SSAValue] = dict(zip(self.block.args, block.args, strict=True))
        block.add_ops([op.clone(copies) for op in ancestors([value])])
        block.add_op(ReturnOp(copies[value]))
        return FuncOp("probe", (block.arg_types, [value.type]), Region(block))

    def observe(self, value: SSAValue) -> Array:
        """An input's value is pinned. A computed one that looks like sizes becomes symbols."""
        computed, number = self.call.computed, len(self.hidden)
        if not all(isinstance(argument, np.ndarray) for argument in self.arguments):
            raise FusecError("what it does depends on values, so the feeds must be NumPy arrays")
        if isinstance(value, BlockArgument):
            return self.pinned.setdefault(value.index, self.arguments[value.index].copy())
        function = self._function_for(value)
        if number not in computed:
            (computed[number],) = evaluate_with_loops(
                function, self.sizes.examples, *self.arguments
            )
        result = computed[number]
        symbolic = np.asarray((result > 0) & (is_like_shape(value) and result.dtype.kind in "iu"))
        probe = Probe(function, result, symbolic)
        shape = self.sizes.computed(number, result[symbolic].tolist())
        example = probe.argument(result)
        assert example is not None
        self._add_argument(Spec(shape, BOOL), probe, example)
        if all(isinstance(size, int) for size in shape):
            return result
        result = result.astype(object)
        result[symbolic] = shape
        return result
