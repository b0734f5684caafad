"""NumPy's dense solvers, at the sizes where fusec's loops beat a host call of LAPACK."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import numpy as np

from fusec.costs import NEGLIGIBLE, cost_model
from fusec.dialects.dtypes import C128, F64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.elementwise import Exp
from fusec.dialects.graph.factorizations import BREAKDOWN, Solvers, for_each
from fusec.dialects.graph.moves import above_diagonal, swapped
from fusec.dialects.index import product
from fusec.dialects.target import L1
from fusec.dialects.tensors import broadcast_shapes
from fusec.frontends.numpy.control.unrolling import MOST_OPS
from fusec.frontends.numpy.frames import caller_location
from fusec.frontends.numpy.host.calls import host_calls
from fusec.frontends.numpy.known import call_on_known
from fusec.frontends.numpy.operands import as_tensor, deliver
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace, dtype_of
from fusec.targets.cpu.description import default_cpu

MOST_EFFORT = 5
"""The solvers that a trace compiles. Each of blocks, unrolling and complex numbers counts twice."""
LARGEST_UNROLLED = 18
"""The most floats in a matrix whose solver is unrolled. The code grows faster than they do."""
_SlogdetResult = type(np.linalg.slogdet(np.empty((0, 0))))


def _solver(function: Any) -> Callable[[Callable[..., Any]], Any]:
    """Registers a solver. It leaves constants to NumPy, and a FusecError makes it a host call."""

    def register(traced: Callable[..., Any]) -> Any:
        @wraps(traced)
        def implementation(*args: Any, **kwargs: Any) -> Any:
            with suppress(LookupError):
                return call_on_known(function, args, kwargs)
            host = host_calls()
            if not host.are_possible or not host.lessons.is_for_cpu:
                raise FusecError(f"numpy.linalg.{function.__name__} is not supported")
            if host.lessons.has_breakdowns:
                raise FusecError(f"in an earlier call, {BREAKDOWN}")
            return traced(*args, **kwargs)

        return implements(function)(implementation)

    return register


class _Problem:
    """A stack of square matrices, with any right sides. NumPy solves all in double precision."""

    def __init__(self, a: Tensor, *sides: Tensor) -> None:
        self.shapes, self.costs = current_trace().shapes, cost_model(default_cpu())
        given = [a, *sides]
        if any(x.rank < 2 or (x.dtype.is_float and x.dtype.bits < 32) for x in given):
            raise FusecError("it takes matrices, of 32 bits or more if they are floats")
        if any(is_bound(size) for x in given for size in x.shape[-2:]):
            raise FusecError("the size of its matrix changes as the program runs")
        for x in given:
            self.shapes.unify(a.shape[-1], x.shape[-2])
        if any(x.shape[-2] != a.shape[-1] or x.spec.size == 0 for x in given):
            raise FusecError("it takes square matrices that are not empty")
        self.shapes.align(*(x.shape[:-2] for x in given))
        self.leading = broadcast_shapes(*(x.shape[:-2] for x in given))
        self.given, self.order = given, a.shape[-1]
        types = (x.dtype.numpy if x.dtype.is_inexact else float for x in given)
        self.dtype = dtype_of(np.result_type(*types))
        self.working = C128 if self.dtype.is_complex else F64
        self.parts = 2 if self.dtype.is_complex else 1

    def _fits(self, nbytes: int) -> bool:
        return self.shapes.holds(math.isqrt(nbytes * 8 // F64.bits // self.parts) - self.order)

    def _is_worth_unrolling(self) -> bool:
        sizes = [x.shape[-2] * x.shape[-1] * self.parts for x in self.given]
        if not all(isinstance(size, int) and size <= LARGEST_UNROLLED for size in sizes):
            return False
        count, many = product(self.leading), NEGLIGIBLE * self.costs.target.lanes()
        return is_bound(count) or self.shapes.holds(count - many)

    def _solvers(self, is_cholesky: bool) -> Solvers:
        """Chooses how to work, and refuses the sizes at which LAPACK is as fast."""
        costs, caches, own = self.costs, self.costs.target.cache_bytes, self.costs.private_level
        strip = costs.chains * costs.target.lanes(F64.bits) // self.parts
        is_wide = any(self.shapes.holds(x.shape[-1] - strip - 1) for x in self.given[1:])
        solvers = Solvers(None, strip, strip if is_wide else None, self._is_worth_unrolling())
        # Each step of LU rewrites the rest of the matrix, where one of Cholesky only reads it.
        if self._fits(costs.capacity(own) if is_cholesky else caches[L1]):
            return solvers
        # Each strip reads all the factors, and a complex product first copies its operands.
        is_plain_cholesky = is_cholesky and not self.dtype.is_complex
        gains = is_cholesky or is_wide or not self.dtype.is_complex
        if not (is_plain_cholesky or (gains and self._fits(caches[own]))):
            raise FusecError("LAPACK is as fast at this size")
        return replace(solvers, block=NEGLIGIBLE * costs.busy_rows)

    def run(self, solver: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
        """Returns the results of one of the `Solvers` for each matrix."""
        trace, solvers = current_trace(), self._solvers(solver is Solvers.cholesky)
        is_long = solvers.block is not None or solvers.is_unrolled
        # A loop's body may be traced again, and its solvers then have the same places.
        place = *(scope.site for scope in trace.scope.outwards()), trace.scope.next_key()[-1]
        efforts = host_calls().solver_efforts | {place: self.parts * (1 + is_long)}
        trace.op_count += MOST_OPS  # A loop around it is then not unrolled.
        if sum(efforts.values()) > MOST_EFFORT:
            raise FusecError("more solvers would take too long to compile")
        host_calls().solver_efforts, trace.may_be_refuted = efforts, True
        # The trace need not know of the sizes that these loops bind.
        builder = replace(trace.builder, location=caller_location(), on_bind=lambda size: size)
        stacks = (
            Tensor(builder, x.value).cast(self.working).broadcast_to((*self.leading, *x.shape[-2:]))
            for x in self.given
        )
        results = for_each(partial(solver, solvers), *stacks)
        return [Tensor(trace.builder, x.value) for x in results]

    def result(self, x: Tensor) -> Any:
        return deliver(x.cast(self.dtype if x.dtype.is_complex else self.dtype.real), None)


@_solver(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    # The transpose of a Hermitian matrix is Hermitian too, and has the transposed factors.
    turned = swapped if upper else lambda x: x
    problem = _Problem(turned(as_tensor(a)))
    (lower,) = problem.run(Solvers.cholesky)
    return problem.result(turned(lower))


def _solved(a: Tensor, b: Tensor) -> tuple[_Problem, Tensor]:
    problem = _Problem(a, b)
    return problem, problem.run(Solvers.solve)[0]


@_solver(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    is_vector = (side := as_tensor(b)).rank == 1
    problem, x = _solved(as_tensor(a), side.reshape((*side.shape, 1)) if is_vector else side)
    return problem.result(x.reshape(x.shape[:-1]) if is_vector else x)


@_solver(np.linalg.inv)
def inv(a: Any) -> Any:
    x = as_tensor(a)
    problem, inverse = _solved(x, above_diagonal(x).equals(0).cast(x.dtype) if x.rank > 1 else x)
    return problem.result(inverse)


@_solver(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    problem = _Problem(as_tensor(a))
    return _SlogdetResult(*map(problem.result, problem.run(Solvers.signed_log_determinant)))


@_solver(np.linalg.det)
def det(a: Any) -> Any:
    problem = _Problem(as_tensor(a))
    sign, logarithm = problem.run(Solvers.signed_log_determinant)
    return problem.result(sign * logarithm.apply(Exp).cast(sign.dtype))
