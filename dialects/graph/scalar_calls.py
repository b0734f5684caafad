"""Calls of a user's own compiled function, one for each element."""

from collections.abc import Sequence

import numpy as np

from fusec.dialects import lanewise
from fusec.dialects.dtypes import U64, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.elementwise import TRANSCENDENTAL_COST, Elementwise
from fusec.dialects.op import TEXT, any_number, param
from fusec.dialects.scalar import Scalar
from fusec.dialects.scalar_functions import scalar_function
from fusec.dialects.tensors import Spec, broadcast_shapes


class CallScalar(Elementwise):
    """The bits, as `ui64`, of what the `callee` gives for each element.

    The callee is a `numba.njit` or `numba.vectorize` function that this process has traced. It may
    loop or index a table, so it runs only on the elements that the program computes.
    """

    name = "graph.call_scalar"
    arity = any_number(1)
    cost = 32 * TRANSCENDENTAL_COST
    callee = param(TEXT)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        wanted = scalar_function(self.callee).parameters
        if tuple(each.dtype for each in operands) != wanted:
            raise FusecError(f"its callee takes {', '.join(map(str, wanted))}")
        return [Spec(broadcast_shapes(*(each.shape for each in operands)), U64)]

    def evaluate(self, *operands: Array) -> Array:
        function, points = scalar_function(self.callee).jitted, np.broadcast(*operands)
        return np.array([function(*point) for point in points], np.uint64).reshape(points.shape)

    def scalar(self, *operands: Scalar) -> Scalar:
        """Builds the call. A first operand says whether the element is wanted."""
        is_wanted, *arguments = operands
        return is_wanted.apply(lanewise.Call.name, *arguments, dtype=U64, callee=self.callee)


OPS = (CallScalar,)
