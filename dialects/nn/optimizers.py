"""Optimisers. Each gives the new values of its state, for `graph.assign` to store.

Coefficients are operands of rank 0 and of any number type. A gradient may be of another float type
than its weight. Loss scales, weight decay that is added to the gradient, and skipped steps are
ordinary ops around these.
"""

from collections.abc import Sequence
from typing import ClassVar

from fusec.dialects.dtypes import F64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import AddN, Composite
from fusec.dialects.op import FLAG, any_number, param
from fusec.dialects.tensors import Spec


def _square_sum(x: Tensor) -> Tensor:
    return (x * x).sum(range(x.rank))


def _require_scalars(*coefficients: Spec) -> None:
    for coefficient in coefficients:
        require_kind(ew.NUMBERS, coefficient)
        if coefficient.rank:
            raise FusecError(f"a coefficient must have rank 0, got {coefficient}")


class Update(Composite):
    """Its operands are a weight, its gradient and more state, and then the coefficients."""

    tensors: ClassVar[int]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        weight, _, *state = operands[: self.tensors]
        for each in operands[: self.tensors]:
            require_kind(ew.FLOATS, each)
            if each.shape != weight.shape:
                raise FusecError(f"the shape of {each} is not that of the weight, {weight}")
        _require_scalars(*operands[self.tensors :])
        return [weight, *state]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dtype = operands[0].dtype.working
        tensors = [each.cast(dtype) for each in operands[: self.tensors]]
        results = self.update(tensors, operands[self.tensors :])
        pairs = zip(results, self.infer(*self.operand_specs), strict=True)
        return [result.cast(spec.dtype) for result, spec in pairs]

    def update(self, tensors: list[Tensor], coefficients: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class Momentum(Update):
    """`(weight, gradient, velocity, rate, momentum)` gives `(weight, velocity)`.

    The velocity becomes `momentum*velocity + gradient`, and the weight moves against it. With
    `nesterov` it moves against `gradient + momentum*velocity`, of the new velocity.
    """

    name = "nn.momentum"
    arity, tensors = 5, 3
    nesterov = param(FLAG, False)

    def update(self, tensors: list[Tensor], coefficients: Sequence[Tensor]) -> list[Tensor]:
        weight, gradient, velocity = tensors
        rate, momentum = (each.cast(weight.dtype) for each in coefficients)
        velocity = momentum * velocity + gradient
        direction = gradient + momentum * velocity if self.nesterov else velocity
        return [weight - rate * direction, velocity]


class Adam(Update):
    """`(weight, gradient, m, v, step, rate, beta1, beta2, epsilon[, decay])` gives
    `(weight, m, v)`.

    `step` counts from 1, for the bias correction. With `decay` this is AdamW.
    """

    name = "nn.adam"
    arity, tensors = range(9, 11), 4

    def moved(self, weight: Tensor, direction: Tensor, rate: Tensor) -> Tensor:
        return weight - rate * direction

    def update(self, tensors: list[Tensor], coefficients: Sequence[Tensor]) -> list[Tensor]:
        weight, gradient, m, v = tensors
        # In f32, 1 - 0.999 would be wrong in its fifth digit.
        step, rate, beta1, beta2, epsilon, *decay = (each.cast(F64) for each in coefficients)

        def scalar(x: Tensor) -> Tensor:
            return x.cast(weight.dtype)

        first, second = (1 / (1 - beta.apply(ew.Pow, step)) for beta in (beta1, beta2))
        m = scalar(beta1) * m + scalar(1 - beta1) * gradient
        v = scalar(beta2) * v + scalar(1 - beta2) * (gradient * gradient)
        direction = m * scalar(first) / ((v * scalar(second)).sqrt() + scalar(epsilon))
        for each in decay:
            direction = direction + scalar(each) * weight
        return [self.moved(weight, direction, scalar(rate)), m, v]


def _trust(weight_norm: Tensor, divisor: Tensor, ratio: Tensor) -> Tensor:
    return select(weight_norm.equals(0) | divisor.equals(0), 1, ratio)


class Lamb(Adam):
    """`nn.adam`, with the step scaled by the weight's norm over its own, or by 1 if either is 0."""

    name = "nn.lamb"

    def moved(self, weight: Tensor, direction: Tensor, rate: Tensor) -> Tensor:
        above, below = (_square_sum(each).sqrt() for each in (weight, direction))
        return weight - rate * _trust(above, below, above / below) * direction


class LarsGradient(Update):
    """`(weight, gradient, decay, trust, epsilon)` gives the gradient for `nn.momentum` to use.

    That is `gradient + decay*weight`, times `trust*norm(weight) / (norm(gradient) +
    decay*norm(weight) + epsilon)`, or times 1 if either norm is 0.
    """

    name = "nn.lars_gradient"
    arity, tensors = 5, 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (weight,) = super().infer(*operands)
        return [Spec(weight.shape, weight.dtype.working)]

    def update(self, tensors: list[Tensor], coefficients: Sequence[Tensor]) -> list[Tensor]:
        weight, gradient = tensors
        decay, trust, epsilon = (each.cast(weight.dtype) for each in coefficients)
        size, slope = (_square_sum(each).sqrt() for each in tensors)
        ratio = _trust(size, slope, trust * size / (slope + decay * size + epsilon))
        return [(gradient + decay * weight) * ratio]


class SquareSum(Composite):
    """The sum of the squares of all elements of all operands, in f32, or f64 if any of them is."""

    name = "nn.square_sum"
    arity = any_number(1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        for each in operands:
            require_kind(ew.FLOATS, each)
        return [Spec((), max((each.dtype.working for each in operands), key=lambda d: d.bits))]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        first, *others = (_square_sum(each.cast(self.spec.dtype)) for each in operands)
        return [first.apply(AddN, *others)]


class ClipFactor(Composite):
    """`(norm, limit)`: 1 if `norm <= limit`, else `limit / norm`."""

    name = "nn.clip_factor"
    arity = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.FLOATS, operands[0])
        _require_scalars(*operands)
        return operands[:1]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        norm = operands[0].widen()
        limit = operands[1].cast(norm.dtype)
        return [select(norm.apply(ew.LessEqual, limit), 1, limit / norm).cast(self.spec.dtype)]


OPS = (Momentum, Adam, Lamb, LarsGradient, SquareSum, ClipFactor)
