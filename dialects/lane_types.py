"""What the type rules of the `loop` and `simt` dialects share: values are scalars or vectors."""

from xdsl.dialects.builtin import VectorType
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import BY_TYPE, DType
from fusec.dialects.errors import FusecError


def lanes_in(value: SSAValue) -> tuple[DType, int]:
    """Returns a value's element type and its number of lanes, or raises if it has neither."""
    element, lanes = value.type, 1
    if isinstance(element, VectorType) and element.get_num_dims() == 1:
        element, lanes = element.element_type, element.element_count()
    if element not in BY_TYPE or BY_TYPE[element].kind in "uc":
        raise FusecError(f"expected a signless scalar or a vector of them, got {value.type}")
    return BY_TYPE[element], lanes


def require_results(op: Operation, count: int) -> None:
    if len(op.results) != count:
        raise FusecError("needs one result type" if count else "has no result")


def require_element(value: SSAValue, dtype: DType, role: str) -> None:
    """Raises unless the value is a scalar or a vector of this element type."""
    if lanes_in(value)[0].scalar_type != dtype.scalar_type:
        raise FusecError(f"{role} must have elements of {dtype.scalar_type}, but is {value.type}")


def require_same(first: SSAValue, *others: SSAValue, roles: str) -> None:
    lanes_in(first)
    for other in others:
        if other.type != first.type:
            raise FusecError(f"{roles} must have one type, not {first.type} and {other.type}")


def require_same_lanes(first: SSAValue, second: SSAValue) -> None:
    if lanes_in(first)[1] != lanes_in(second)[1]:
        raise FusecError(f"{first.type} and {second.type} must have equally many lanes")
