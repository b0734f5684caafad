"""Ops with a value for each channel: batch norm, and biases.

In training, batch norm has two stages, between which workers can combine their statistics.
"""

from collections.abc import Sequence

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite, Mean, Var
from fusec.dialects.index import Index, product
from fusec.dialects.nn.norms import inverse_root
from fusec.dialects.op import FLAG, INTEGER, REAL, param
from fusec.dialects.tensors import Spec, normalize_axes


class PerChannel(Composite):
    """The channels lie along `axis`: 1 for NCHW, -1 for NHWC."""

    axis = param(INTEGER, 1)

    def check_channels(self, x: Spec, *vectors: Spec) -> None:
        """Checks that the vectors have a value for each channel, and x's working type."""
        require_kind(ew.FLOATS, x)
        (axis,) = normalize_axes([self.axis], x.rank)
        require_same(*vectors)
        if vectors[0].shape != (x.shape[axis],) or vectors[0].dtype.working is not x.dtype.working:
            raise FusecError(f"{x} needs one value per channel on axis {axis}, got {vectors[0]}")

    def statistic(self, x: Spec) -> Spec:
        """Returns the type of a statistic between the stages, which is not rounded to 16 bits."""
        require_kind(ew.FLOATS, x)
        (axis,) = normalize_axes([self.axis], x.rank)
        return Spec((x.shape[axis],), x.dtype.working)

    @property
    def other_axes(self) -> list[int]:
        rank = self.operand_specs[0].rank
        return [axis for axis in range(rank) if axis != self.axis % rank]

    @property
    def count(self) -> Index:
        return product(self.operand_specs[0].shape[axis] for axis in self.other_axes)

    def spread(self, vector: Tensor) -> Tensor:
        return vector.along(self.axis, self.operand_specs[0].rank)


class BatchNormParams(PerChannel):
    epsilon = param(REAL, 1e-5)
    momentum = param(REAL, 0.1)

    def normalized(self, x: Tensor, *vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns y and inv_std, given gamma, beta, the mean and the variance."""
        gamma, beta, mean, variance = (vector.widen() for vector in vectors)
        inv_std = inverse_root(variance, self.epsilon)
        y = (x.widen() - self.spread(mean)) * self.spread(gamma * inv_std) + self.spread(beta)
        return y.cast(x.dtype), inv_std.cast(vectors[0].dtype)


class BatchNormReduce(PerChannel):
    """Gives each channel's `(mean, biased variance, count)`, in `f32` or wider."""

    name = "nn.batch_norm_reduce"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        statistic = self.statistic(operands[0])
        return [statistic, statistic, Spec((), statistic.dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x = operands[0].widen()
        moments = (x.reduce(kind, self.other_axes, keepdims=False) for kind in (Mean, Var))
        return [*moments, x.like(self.count)]


class CombineMoments(Composite):
    """`(means, variances, counts)`, with a row for each worker, give those of all their data."""

    name = "nn.combine_moments"
    arity = 3

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        means, variances, counts = operands
        require_kind(ew.FLOATS, *operands)
        require_same(means, variances)
        if means.rank != 2 or counts.shape != means.shape[:1]:
            raise FusecError(f"needs a row of {means} for each count, got {counts}")
        return [*[Spec(means.shape[1:], means.dtype)] * 2, Spec((), means.dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        means, variances, counts = (operand.widen() for operand in operands)
        total = counts.sum([0])
        shares = (counts / total).along(0, 2)

        def weighted(rows: Tensor) -> Tensor:
            """Returns the weighted mean, without the workers that have no data and so NaN."""
            return select(shares > 0, rows * shares, 0).sum([0])

        mean = weighted(means)
        variance = weighted(variances + (means - mean) * (means - mean))
        return [each.cast(self.spec.dtype) for each in (mean, variance, total)]


class BatchNormUpdate(BatchNormParams):
    """`nn.batch_norm` in training, given `(mean, variance, count)` after its five operands."""

    name = "nn.batch_norm_update"
    arity = 8

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_channels(*operands[:5])
        require_same(statistic := self.statistic(operands[0]), *operands[5:7])
        require_same(Spec((), statistic.dtype), operands[7])
        return operands[:5]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, gamma, beta, running_mean, running_var, mean, variance, count = operands
        y, inv_std = self.normalized(x, gamma, beta, mean, variance)
        batch = mean, variance * (count / (count - 1))
        moved = [
            ((1 - self.momentum) * old.widen() + self.momentum * new).cast(old.dtype)
            for old, new in zip((running_mean, running_var), batch, strict=True)
        ]
        return [y, mean.cast(gamma.dtype), inv_std, *moved]


class BatchNorm(BatchNormParams):
    """`(x, gamma, beta, running_mean, running_var)` gives
    `(y, mean, inv_std, new_running_mean, new_running_var)`.

    In training, the running statistics move by `momentum` towards the batch's mean and unbiased
    variance. Otherwise they are the statistics used, and stay as they are.
    """

    name = "nn.batch_norm"
    arity = 5
    training = param(FLAG, True)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_channels(*operands)
        return operands

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, _, _, *running = operands
        if not self.training:
            y, inv_std = self.normalized(*operands)
            return [y, running[0], inv_std, *running]
        statistics = x.builder.results(BatchNormReduce, x, axis=self.axis)
        return x.builder.results(BatchNormUpdate, *operands, *statistics, **self.stated)


class BatchNormGradReduce(PerChannel):
    """`(dy, x, mean, inv_std)` gives `(dgamma, dbeta, count)`, which workers add together."""

    name = "nn.batch_norm_grad_reduce"
    arity = 4

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(*operands[:2])
        self.check_channels(*operands[1:])
        statistic = self.statistic(operands[0])
        return [statistic, statistic, Spec((), statistic.dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, x, mean, inv_std = (operand.widen() for operand in operands)
        dbeta = dy.sum(self.other_axes)
        dgamma = (dy * (x - self.spread(mean))).sum(self.other_axes) * inv_std
        return [dgamma, dbeta, x.like(self.count)]


class BatchNormGradUpdate(PerChannel):
    """`(dy, x, gamma, mean, inv_std, dgamma, dbeta, count)` gives dx, in training."""

    name = "nn.batch_norm_grad_update"
    arity = 8

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(*operands[:2])
        self.check_channels(*operands[1:5])
        require_same(statistic := self.statistic(operands[0]), *operands[5:7])
        require_same(Spec((), statistic.dtype), operands[7])
        return operands[:1]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, x, gamma, mean, inv_std, dgamma, dbeta, count = (each.widen() for each in operands)
        slope = self.spread(dgamma * inv_std / count)
        inner = dy - self.spread(dbeta / count) - (x - self.spread(mean)) * slope
        return [(inner * self.spread(gamma * inv_std)).cast(self.spec.dtype)]


class BatchNormGrad(PerChannel):
    """`(dy, x, gamma, mean, inv_std)` gives `(dx, dgamma, dbeta)`.

    Outside training the statistics are constants, so no gradient flows through them.
    """

    name = "nn.batch_norm_grad"
    arity = 5
    training = param(FLAG, True)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        dy, x, *vectors = operands
        require_same(dy, x)
        self.check_channels(x, *vectors)
        return [x, vectors[0], vectors[0]]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, x, gamma, mean, inv_std = operands
        totals = x.builder.results(BatchNormGradReduce, dy, x, mean, inv_std, axis=self.axis)
        if self.training:
            dx = x.builder.op(BatchNormGradUpdate, *operands, *totals, axis=self.axis)
        else:
            dx = (dy.widen() * self.spread(gamma.widen() * inv_std.widen())).cast(x.dtype)
        return [dx, *(total.cast(gamma.dtype) for total in totals[:2])]


class BiasAdd(PerChannel):
    """`(x, bias)`: x with each channel's bias added."""

    name = "nn.bias_add"
    arity = 2
    axis = param(INTEGER, -1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_channels(*operands)
        return operands[:1]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, bias = operands
        return [(x.widen() + self.spread(bias.widen())).cast(x.dtype)]


class BiasAddGrad(PerChannel):
    """The bias's gradient, from dy."""

    name = "nn.bias_add_grad"
    axis = param(INTEGER, -1)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [Spec(self.statistic(operands[0]).shape, operands[0].dtype)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        return [operands[0].sum(self.other_axes)]


OPS = (
    *(BatchNorm, BatchNormReduce, CombineMoments, BatchNormUpdate),
    *(BatchNormGrad, BatchNormGradReduce, BatchNormGradUpdate),
    *(BiasAdd, BiasAddGrad),
)
