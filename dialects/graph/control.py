"""The ops that join tensors and sizes to `scf`'s control flow, and to the host.

No kernel computes them. They pass through lowering unchanged, and the host program runs them.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    IndexType,
    LocationAttr,
    NoneAttr,
    TensorType,
    i1,
    i64,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import MemoryWriteEffect, Pure

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, I64, Array, DType
from fusec.dialects.errors import ERRORS_BY_NAME, FusecError, FusecValueError
from fusec.dialects.graph.borrowing import WrongResult
from fusec.dialects.index import Index, evaluate, is_variable, least_value, names, variable
from fusec.dialects.op import FLAG, INDEX, INTEGERS, SIZE_NAME, TEXT, Op, any_number, one_of, param
from fusec.dialects.tensors import Spec, spec_of

HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The Python functions that `graph.call_host` may name."""
ShapeAndType = tuple[tuple[Index | None, ...], DType]


def is_integer(type_: Attribute) -> bool:
    return type_ == i64 or isinstance(type_, IndexType)


def is_unsized(type_: Attribute) -> bool:
    """Returns whether the type is a tensor with an unnamed `?`, such as `tensor<?x8xf32>`."""
    if not isinstance(type_, TensorType) or not isinstance(type_.encoding, NoneAttr):
        return False
    return DYNAMIC_INDEX in type_.get_shape()


def is_sized(type_: Attribute) -> bool:
    """Returns whether this is a tensor type that `spec_of` can read."""
    return isinstance(type_, TensorType) and not is_unsized(type_)


def unsized_type(shape: Sequence[int | None], dtype: DType) -> Attribute:
    return TensorType(dtype.element_type, [DYNAMIC_INDEX if n is None else n for n in shape])


def pattern_of(type_: Attribute) -> ShapeAndType:
    """Returns the shape and element type of any tensor type. An unnamed size is None."""
    if not is_unsized(type_):
        return spec_of(type_).shape, spec_of(type_).dtype
    assert isinstance(type_, TensorType)
    if type_.element_type not in dtypes.BY_TYPE:
        raise FusecError(f"the element type {type_.element_type} is not supported")
    shape = tuple(None if n == DYNAMIC_INDEX else n for n in type_.get_shape())
    return shape, dtypes.BY_TYPE[type_.element_type]


def _open_sizes(unsized: Attribute, spec: Spec) -> list[Index]:
    """Returns the sizes that the spec has where the type has a `?`."""
    shape, dtype = pattern_of(unsized)
    pairs = list(zip(shape, spec.shape, strict=False))
    fits = dtype is spec.dtype and len(shape) == spec.rank
    if not is_unsized(unsized) or not fits or any(n not in (None, size) for n, size in pairs):
        raise FusecError(f"{unsized} must be {spec}, with a '?' for at least one size")
    return [size for n, size in pairs if n is None]


class ControlOp(Op):
    traits = traits_def(MemoryWriteEffect())
    result_count: ClassVar[int | None] = 0
    declares_type: ClassVar[bool] = True

    def binds(self) -> list[str]:
        """Returns the sizes that this op defines for the rest of its block."""
        return []

    def check_form(self) -> None:
        super().check_form()
        if self.result_count not in (None, len(self.results)):
            raise FusecError(f"needs {self.result_count} result types")


class Size(ControlOp):
    """The size `value` as an `i64` or an `index`, such as a bound of `scf.for`."""

    name = "graph.size"
    traits = traits_def(Pure())
    result_count = 1
    value = param(INDEX)

    def check(self) -> None:
        if not is_integer(self.result.type):
            raise FusecError("gives an i64 or an index")


class Holds(ControlOp):
    """Whether the expression `constraint` is at least 0, as an `i1` for `scf.if`."""

    name = "graph.holds"
    traits = traits_def(Pure())
    result_count = 1
    constraint = param(INDEX)

    def check(self) -> None:
        if self.result.type != i1:
            raise FusecError("gives an i1")


class Item(ControlOp):
    """The element of a tensor of rank 0, as an `i1`, an `i64` or an `index`."""

    name = "graph.item"
    traits = traits_def(Pure())
    arity = 1
    result_count = 1

    def check(self) -> None:
        wanted = Spec((), BOOL if self.result.type == i1 else I64)
        if self.result.type != i1 and not is_integer(self.result.type):
            raise FusecError("gives an i1, an i64 or an index")
        if spec_of(self.operands[0]) != wanted:
            raise FusecError(f"takes {wanted}, got {spec_of(self.operands[0])}")


class Bind(ControlOp):
    """Gives an `i64` or an `index` the name `size`, for the rest of the block.

    The value must be at least 1, or at least 0 if the name starts with an underscore.
    """

    name = "graph.bind"
    declares_type = False
    arity = 1
    size = param(SIZE_NAME)

    def binds(self) -> list[str]:
        return [self.size.text]

    def check(self) -> None:
        if not is_integer(self.operands[0].type):
            raise FusecError(f"takes an i64 or an index, got {self.operands[0].type}")


class WrongGuess(FusecValueError):
    """A guard has found that the call is not of the kind that the function was made for."""


def unmet_error(
    message: str, error: str, is_guess: bool, shown: Mapping[str, int], location: LocationAttr
) -> FusecError:
    """Returns the error of a `graph.require` with these parameters."""
    if is_guess:  # The importer knows a refuted guess by its exact text.
        return WrongGuess(message, location)
    detail = f", with {', '.join(f'{x} = {value}' for x, value in shown.items())}" if shown else ""
    return ERRORS_BY_NAME[error](message + detail, location)


class Require(ControlOp):
    """Raises an `error` with the `message` unless the expression `constraint` is at least 0.

    With `is_guess`, it guards what a front end assumed, and a failure asks for another import.
    """

    name = "graph.require"
    declares_type = False
    constraint = param(INDEX)
    message = param(TEXT)
    error = param(one_of(*ERRORS_BY_NAME), "ValueError")
    is_guess = param(FLAG, False)

    @classmethod
    def of_bound_size(cls, name: str, location: LocationAttr) -> Self:
        """Returns the check that a size, which has just been bound, is not below its range."""
        least = least_value(name)
        message = f"the size {name} must be at least {least}"
        return cls.make((), (), location, constraint=variable(name) - least, message=message)

    @property
    def shown(self) -> list[str]:
        """The sizes that its message names, whose values its error shows."""
        return sorted(names(self.constraint).intersection(re.findall(r"\w+", self.message)))

    def failure(self, sizes: Mapping[str, int]) -> FusecError:
        shown = {name: sizes[name] for name in self.shown}
        return unmet_error(self.message, self.error, self.is_guess, shown, self.location)


class ForgetShape(ControlOp):
    """The operand, with a `?` and no name for some sizes, so that they may differ between the
    steps of a loop or the branches of an `scf.if`."""

    name = "graph.forget_shape"
    traits = traits_def(Pure())
    arity = 1
    result_count = 1

    def check(self) -> None:
        _open_sizes(self.result.type, spec_of(self.operands[0]))


class BindShape(ControlOp):
    """The operand, with a new name for each `?`. Names are bound as `graph.bind` binds them."""

    name = "graph.bind_shape"
    arity = 1
    result_count = 1

    def binds(self) -> list[str]:
        return [*map(str, _open_sizes(self.operands[0].type, spec_of(self.result)))]

    def check(self) -> None:
        if not all(map(is_variable, _open_sizes(self.operands[0].type, spec_of(self.result)))):
            raise FusecError("needs a name of its own for each '?'")


class Fence(ControlOp):
    """Each operand's memory, as any `graph.assign` to it has left it. It ends the operand's life.

    `bufferize` inserts these, to update tensors in place. One that `lends` gives an argument's
    memory as a buffer, which loops may take over. The caller sees all that is stored there.
    """

    name = "graph.fence"
    declares_type = False
    arity = any_number(1)
    result_count = None
    lends = param(FLAG, False)

    @classmethod
    def from_syntax(
        cls, operands: Sequence[SSAValue], types: Sequence[Attribute], params: dict[str, Any]
    ) -> Self:
        return cls.make(operands, types or [x.type for x in operands], **params)

    def check(self) -> None:
        if [*map(spec_of, self.operands)] != [*map(spec_of, self.results)]:
            raise FusecError("its results must have the types of its operands")


def _as_seen(values: Sequence[SSAValue], paired: Sequence[int]) -> list[ShapeAndType]:
    patterns = enumerate(pattern_of(x.type) for x in values)
    return [(x[0][:-1], dtypes.COMPLEX_OF[x[1]]) if n in paired else x for n, x in patterns]


class CallHost(ControlOp):
    """Calls the Python function that is registered as `callee`, on copies of the operands.

    Such calls keep their order, and are made even if their results are not used. `expand-complex`
    lists the `complex_operands` and `complex_results`, which the op then has as pairs of floats.
    """

    name = "graph.call_host"
    arity = any_number()
    result_count = None
    callee = param(TEXT)
    complex_operands = param(INTEGERS, ())
    complex_results = param(INTEGERS, ())

    def check(self) -> None:
        for operand in self.operands:
            spec_of(operand)
        for result in self.results:
            pattern_of(result.type)
        for values, paired in (
            (self.operands, self.complex_operands),
            (self.results, self.complex_results),
        ):
            for n in paired:
                shape, dtype = pattern_of(values[n].type) if 0 <= n < len(values) else ((), BOOL)
                if shape[-1:] != (2,) or dtype not in dtypes.COMPLEX_OF:
                    raise FusecError(f"it has no pairs of floats at position {n}")

    @property
    def seen_operands(self) -> list[ShapeAndType]:
        """The shape and type of each array that the callee takes."""
        return _as_seen(self.operands, self.complex_operands)

    @property
    def seen_results(self) -> list[ShapeAndType]:
        return _as_seen(self.results, self.complex_results)

    def check_results(self, arrays: Sequence[Array], shapes: Sequence[Sequence[Any]]) -> None:
        """Raises WrongResult unless the arrays have the declared types, and these shapes."""
        causes, axes, has_types = [], [], True
        for n, (array, (_, dtype)) in enumerate(zip(arrays, self.seen_results, strict=True)):
            has_type = array.ndim == len(shapes[n]) and array.dtype == dtype.numpy
            pairs = enumerate(zip(shapes[n], array.shape, strict=False))
            axes += (wrong := [(n, axis) for axis, (x, size) in pairs if x not in (None, size)])
            has_types &= has_type
            if wrong or not has_type:
                declared = f"{dtype}[{', '.join('?' if x is None else str(x) for x in shapes[n])}]"
                causes.append(f"{declared}, and gave {array.dtype.name}{list(array.shape)}")
        if causes:
            error = WrongResult(f"{self.callee!r} must give {causes[0]}", self.location)
            error.callee, error.axes = self.callee, axes if has_types else ()
            raise error

    def call(self, operands: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        """Returns the callee's results, which have the declared types and memory of their own."""
        if self.callee not in HOST_FUNCTIONS:
            raise FusecError(f"no host function is registered as {self.callee!r}", self.location)
        paired = self.complex_operands
        operands = [dtypes.as_complex(x) if n in paired else x for n, x in enumerate(operands)]
        returned = HOST_FUNCTIONS[self.callee](*(x.copy() for x in operands))
        if not self.results:
            return []
        is_many = isinstance(returned, tuple | list) and len(self.results) > 1
        given = map(np.asarray, returned if is_many else [returned])
        arrays = [x.astype(x.dtype.newbyteorder("="), order="C") for x in given]
        if len(arrays) != len(self.results):
            cause = f"{self.callee!r} must give {len(self.results)} results, and gave {len(arrays)}"
            raise FusecError(cause, self.location)
        shapes = (shape for shape, _ in self.seen_results)
        self.check_results(arrays, [[n and evaluate(n, sizes) for n in x] for x in shapes])
        return [
            dtypes.as_pairs(x) if n in self.complex_results else x for n, x in enumerate(arrays)
        ]


OPS = (Size, Holds, Item, Bind, Require, ForgetShape, BindShape, Fence, CallHost)
