"""One run of a function on stand-ins: the graph so far, its inputs, and its script."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import dtypes
from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.sources import Constant
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import FUNCTIONS, Index, Indices, coefficient, names, substitute, variable
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.tracing.frames import caller_location
from fusec.frontends.tracing.script import Script, Source, call, expression, source_of
from fusec.frontends.tracing.shapes import Shapes
from fusec.runtime.arguments import Strided
from fusec.transforms.simplify import LARGEST_FOLDED

_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def dtype_of(spelling: Any) -> DType:
    name = np.dtype(spelling).name
    if name not in dtypes.BY_NUMPY_NAME:
        raise FusecError(f"arrays of {name} are not supported")
    return dtypes.BY_NUMPY_NAME[name]


class NumPy(Protocol):
    """What the stand-ins hand NumPy's calls to."""

    def ufunc(
        self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any: ...
    def function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def get_item(self, array: Any, key: Any) -> Any: ...
    def set_item(self, array: Any, key: Any, value: Any) -> None: ...
    def input_array(self, example: Strided, source: Source) -> Any: ...


class Trace:
    def __init__(self, shapes: Shapes, numpy: NumPy) -> None:
        self.shapes = shapes
        self.numpy = numpy
        self.script = Script()
        self.block = Block()
        self._op_count = 0
        self.builder = GraphBuilder(self._append)
        self.inputs: dict[Source, Tensor] = {}
        self.constants: dict[SSAValue, Array] = {}
        """The inputs that are the same on every call."""
        self.sizes: dict[Index, Source] = {}
        """Where the script finds each size of an input."""
        self.relies_on_layout = False
        """Whether a reshape was a view, or was not, because of how the inputs lie in memory."""
        self.mutates = False
        self.input_storages: list[Any] = []
        self.is_on_device = False
        """Whether the function has been given an array that is on a GPU."""

    def _append(self, op: Operation) -> None:
        op.location = caller_location()
        if (
            isinstance(op, Elementwise | Copy)
            and op.spec.rank > 1
            and op.spec.shape[-1] != op.spec.size
        ):
            self.shapes.fix_if_unrolled(op.spec.shape[-1])
        self._op_count += 1
        require_within(self._op_count, MAX_OPS, "the number of ops, with loops unrolled,")
        self.block.add_op(op)

    def input(self, source: Source, spec: Spec, name: str = "") -> Tensor:
        if source not in self.inputs:
            location = NameLoc(StringAttr(name), NoneAttr()) if name else None
            argument = self.block.insert_arg(tensor_type(spec), len(self.block.args), location)
            self.inputs[source] = Tensor(self.builder, argument)
        return self.inputs[source]

    def declare_sizes(self, source: Source, shape: Indices) -> None:
        """Notes that the script can learn these sizes, and their symbols, from an input."""
        for axis, size in enumerate(shape):
            actual = self.sizes.setdefault(size, expression("{}.shape[{}]", source, axis))
            for name in names(size):
                slope, offset = coefficient(size, name), substitute(size, {name: 0})
                if isinstance(slope, int) and isinstance(offset, int):
                    solved = expression("({} - {}) // {}", actual, offset, slope)
                    self.sizes.setdefault(variable(name), solved)

    def size_source(self, size: Index) -> Source:
        if isinstance(size, int):
            return source_of(size)
        if size not in self.sizes:
            symbols = sorted(size.names)
            if not all(variable(name) in self.sizes for name in symbols):
                self.shapes.fix(size)
            function = eval(f"lambda {', '.join(symbols)}: {size}", dict(FUNCTIONS))
            self.sizes[size] = call(function, *(self.sizes[variable(name)] for name in symbols))
        return self.sizes[size]

    def constant(self, array: Array) -> Tensor:
        """What the array holds now. It was made by the function, from nothing that can change."""
        dtype = dtype_of(array.dtype)
        spec = Spec(array.shape, dtype)
        if array.size <= LARGEST_FOLDED:
            values = tuple(map(dtype.round, array.ravel().tolist()))
            if array.ndim == 0:
                return self.builder.fill(values[0], dtype)
            return self.builder.op(Constant, spec=spec, values=values)
        kept = np.array(array, dtype.numpy)
        tensor = self.input(source_of(kept), spec, "constant")
        self.constants[tensor.value] = kept
        return tensor

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def active_trace() -> Trace | None:
    return _active.get()


def current_trace() -> Trace:
    if (trace := _active.get()) is None:
        raise FusecError("a traced value was kept, and used after its function had returned")
    return trace
