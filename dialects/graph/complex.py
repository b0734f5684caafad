"""The ops that make complex tensors, and take them apart.

No kernel sees a complex number: `expand-complex` rewrites every op on them as ops on their parts.
"""

from collections.abc import Sequence

import numpy as np

from fusec.dialects.dtypes import COMPLEX_OF, Array, as_complex, as_pairs
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, require_kind
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.tensors import Spec, broadcast_shapes, complex_spec, pairs_spec


class Complex(Elementwise):
    """The complex numbers with these real and imaginary parts, which are `f32` or `f64`."""

    name = "graph.complex"
    arity = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind("f", *operands)
        if operands[0].dtype not in COMPLEX_OF:
            raise FusecError(f"takes f32 or f64 elements, got {operands[0]}")
        shape = broadcast_shapes(*(x.shape for x in operands))
        return [Spec(shape, COMPLEX_OF[operands[0].dtype])]

    def evaluate(self, *operands: Array) -> Array:
        return as_complex(np.stack(np.broadcast_arrays(*operands), -1))


class Part(Elementwise):
    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind("c", *operands)
        return [Spec(operands[0].shape, operands[0].dtype.real)]


class Real(Part):
    """The real parts of complex numbers."""

    name = "graph.real"

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].real


class Imag(Part):
    """The imaginary parts of complex numbers."""

    name = "graph.imag"

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].imag


class AsPairs(GraphOp):
    """Complex numbers as floats, with the real and the imaginary part along a new last axis."""

    name = "graph.as_pairs"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind("c", *operands)
        return [pairs_spec(operands[0])]

    def evaluate(self, *operands: Array) -> Array:
        return as_pairs(operands[0])


class AsComplex(GraphOp):
    """The inverse of `graph.as_pairs`."""

    name = "graph.as_complex"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [complex_spec(operands[0])]

    def evaluate(self, *operands: Array) -> Array:
        return as_complex(operands[0])


OPS = (Complex, Real, Imag, AsPairs, AsComplex)
