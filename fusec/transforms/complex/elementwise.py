"""Expands elementwise ops on complex numbers, to ops on their planes."""

import operator
from collections.abc import Callable

from fusec.dialects.dtypes import BOOL
from fusec.dialects.graph import complex_arithmetic as arithmetic
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.complex import AsPairs, Imag, Part
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.graph.complex_functions import FUNCTIONS, power
from fusec.dialects.graph.lengths import hypot
from fusec.dialects.graph.movement import beneath_views
from fusec.transforms.complex.forms import Expansion, from_parts, pairs, parts
from fusec.transforms.simplify import uniform_value


def _each_part(function: Callable[..., Tensor]) -> Callable[..., Parts]:
    return lambda *operands: Parts(*map(function, *operands))


def _power(a: Parts, b: Parts) -> Parts:
    re, im = (uniform_value(beneath_views(x.value)) for x in b)
    return power(a, b, None if re is None or im is None else complex(re, im))


_FORMULAS: dict[str, Callable[..., Parts | Tensor]] = {
    **FUNCTIONS,
    "add": _each_part(operator.add),
    "sub": _each_part(operator.sub),
    "neg": _each_part(operator.neg),
    "round": _each_part(lambda x: x.apply(ew.Round)),
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
    "sign": arithmetic.sign,
    "pow": _power,
    "abs": lambda z: hypot(*z),
    "eq": lambda a, b: a.re.equals(b.re) & a.im.equals(b.im),
    "ne": lambda a, b: a.re.apply(ew.NotEqual, b.re) | a.im.apply(ew.NotEqual, b.im),
    "is_nan": lambda z: z.either(ew.IsNan),
    "is_inf": lambda z: z.either(ew.IsInf),
    "is_finite": lambda z: z.re.apply(ew.IsFinite) & z.im.apply(ew.IsFinite),
}


class ExpandUfunc(Expansion[ew.Ufunc]):
    """f(z, ...) = its formula on the parts."""

    root = ew.Ufunc

    def expanded(self, op: ew.Ufunc, *operands: Tensor) -> list[Tensor]:
        y, shape = _FORMULAS[op.name.removeprefix("graph.")](*map(parts, operands)), op.spec.shape
        return [from_parts(y, shape) if isinstance(y, Parts) else y.broadcast_to(shape)]


class ExpandSelect(Expansion[ew.Select]):
    """select(c, a, b) = select(c, re a, re b) + i select(c, im a, im b)"""

    root = ew.Select

    def expanded(self, op: ew.Select, *operands: Tensor) -> list[Tensor]:
        condition, *branches = operands
        return [from_parts(arithmetic.choose(condition, *map(parts, branches)), op.spec.shape)]


class ExpandCast(Expansion[ew.Cast]):
    """A cast gives a real number an imaginary part of 0, and drops that of a complex one."""

    root = ew.Cast
    needs_complex_operand = False

    def expanded(self, op: ew.Cast, *operands: Tensor) -> list[Tensor] | None:
        (x,), dtype = operands, op.spec.dtype
        if not x.dtype.is_complex:
            return [self._parts_of_real(x, op).joined()] if dtype.is_complex else None
        z = parts(x)
        if dtype.is_complex:
            return [from_parts(Parts(*(each.cast(dtype.real) for each in z)), x.shape)]
        return [(~z.is_zero if dtype is BOOL else z.re.cast(dtype)).broadcast_to(x.shape)]

    def _parts_of_real(self, x: Tensor, op: ew.Cast) -> Parts:
        """Returns the parts. A constant stays one, since a power looks at its exponent."""
        dtype, number = op.spec.dtype.real, uniform_value(x)
        return Parts.of(x.cast(dtype) if number is None else x.builder.fill(number, dtype, x.shape))


class TakeApart(Expansion[Part | AsPairs]):
    """real(complex(re, im)) = re, as_pairs(as_complex(x)) = x, and so on."""

    root = (Part, AsPairs)

    def expanded(self, op: Part | AsPairs, *operands: Tensor) -> list[Tensor]:
        (z,) = operands
        if isinstance(op, AsPairs):
            return [pairs(z)]
        return [parts(z)[isinstance(op, Imag)].broadcast_to(z.shape)]
