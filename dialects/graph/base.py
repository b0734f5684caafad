"""What every op on tensors provides: a type rule, and a meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import Pure

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.index import Index, least_value, names
from fusec.dialects.op import Op
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import Spec, spec_of, tensor_type

_KIND_NAMES = {
    "b": "i1",
    "i": "signed integer",
    "u": "unsigned integer",
    "f": "float",
    "c": "complex",
}


class GraphOp(Op):
    traits = traits_def(Pure())
    arity: ClassVar[int | range] = 1
    is_primitive: ClassVar[bool] = True
    declares_type: ClassVar[bool] = False
    """If true, the result type is given, as a reshape's is, rather than inferred."""
    has_library_routine: ClassVar[bool] = False
    holds_products: ClassVar[bool] = False
    """If true, the op decomposes into matrix products, each of which a library could run."""

    @property
    def is_mergeable(self) -> bool:
        """Whether an equal op on the same operands should take this one's place."""
        return True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        """Returns the result types. Raises a FusecError if the operands do not suit the op."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array:
        """Computes a primitive's result in NumPy. Every size is concrete by now."""
        raise NotImplementedError

    def expand(
        self, insert: Callable[[Operation], object], known: dict[object, GraphOp] | None = None
    ) -> list[SSAValue]:
        """Builds a composite's decomposition."""
        raise NotImplementedError

    def requirements(self) -> list[tuple[Index, str]]:
        """Returns the op's constraints: expressions that must be at least 0, with error messages.

        A constraint on a symbolic size is checked when that size becomes known.
        """
        return []

    @property
    def spec(self) -> Spec:
        return spec_of(self.results[0])

    @property
    def operand_specs(self) -> list[Spec]:
        return [spec_of(operand) for operand in self.operands]

    @classmethod
    def build(
        cls,
        operands: Sequence[SSAValue] = (),
        spec: Spec | None = None,
        location: LocationAttr | None = None,
        **params: Any,
    ) -> Self:
        """Creates and checks an op. `spec` is the result type of an op that declares it."""
        op = cls.make(operands, () if spec is None else [tensor_type(spec)], location, **params)
        op.check_form()
        op.set_result_types(map(tensor_type, op._inferred()))
        return op

    @classmethod
    def from_syntax(
        cls, operands: Sequence[SSAValue], types: Sequence[Attribute], params: dict[str, Any]
    ) -> Self:
        if not types:
            return cls.build(operands, **params)
        op = cls.make(operands, types, **params)
        op.check_form()
        op.check()
        return op

    def _inferred(self) -> list[Spec]:
        if self.declares_type and len(self.results) != 1:
            raise FusecError("needs one result type, after a ':'")
        inferred = list(self.infer(*self.operand_specs))
        for constraint, complaint in self.requirements():
            # An op on a size that is bound as the program runs may never be reached.
            if is_nonnegative(-1 - constraint, {}) and all(map(least_value, names(constraint))):
                raise FusecValueError(complaint)
        return inferred

    def check(self) -> None:
        inferred, declared = self._inferred(), [spec_of(result) for result in self.results]
        if inferred != declared:
            raise FusecError(
                f"gives {', '.join(map(str, inferred))}, "
                f"but is declared to give {', '.join(map(str, declared))}"
            )


def require_kind(kinds: str, *operands: Spec) -> None:
    """Raises a FusecError unless all operands have one element type, of one of these kinds."""
    if len({operand.dtype for operand in operands}) > 1:
        listed = " and ".join(map(str, operands))
        raise FusecError(f"the element types of {listed} differ; add a graph.cast")
    if operands[0].dtype.kind not in kinds:
        wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds if kind != "c" or kinds == "c")
        raise FusecError(f"takes {wanted} elements, got {operands[0]}")


def require_same(first: Spec, *others: Spec) -> None:
    for other in others:
        if other != first:
            raise FusecError(f"the types {first} and {other} must be the same")


def concrete(sizes: Sequence[Index]) -> tuple[int, ...]:
    known = tuple(size for size in sizes if isinstance(size, int))
    assert len(known) == len(sizes), f"{sizes} is symbolic"
    return known
