"""Normalisation layers."""

from collections.abc import Sequence

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Composite, Mean, Var
from fusec.dialects.index import Index, product
from fusec.dialects.op import FLAG, INTEGER, REAL, param
from fusec.dialects.tensors import Spec, normalize_axes


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return 1 / (x + epsilon).apply(ew.Sqrt)


class PerChannel(Composite):
    """An op with statistics for each position along `axis`: 1 for NCHW, -1 for NHWC."""

    axis = param(INTEGER, 1)

    def check_channels(self, x: Spec, *vectors: Spec) -> None:
        """The vectors share a type, which is x's or, beside a 16-bit x, may be f32."""
        require_kind(ew.FLOATS, x)
        (axis,) = normalize_axes([self.axis], x.rank)
        require_same(*vectors)
        if vectors[0].shape != (x.shape[axis],) or vectors[0].dtype.working is not x.dtype.working:
            raise FusecError(f"{x} needs one value per channel on axis {axis}, got {vectors[0]}")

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
        x, gamma, beta, running_mean, running_var = (operand.widen() for operand in operands)
        mean, variance = running_mean, running_var
        if self.training:
            mean = x.reduce(Mean, self.other_axes, keepdims=False)
            variance = x.reduce(Var, self.other_axes, keepdims=False)
            count = x.like(self.count)
            unbiased = variance * (count / (count - 1))
            running_mean = (1 - self.momentum) * running_mean + self.momentum * mean
            running_var = (1 - self.momentum) * running_var + self.momentum * unbiased
        inv_std = _inverse_root(variance, self.epsilon)
        y = (x - self.spread(mean)) * self.spread(gamma * inv_std) + self.spread(beta)
        results = y, mean, inv_std, running_mean, running_var
        return [result.cast(like.dtype) for result, like in zip(results, operands, strict=True)]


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
        dy, x, gamma, mean, inv_std = (operand.widen() for operand in operands)
        centered = x - self.spread(mean)
        dbeta = dy.sum(self.other_axes)
        dgamma = (dy * centered).sum(self.other_axes) * inv_std
        if self.training:
            slope = dgamma * inv_std / self.count
            dy = dy - self.spread(dbeta / self.count) - centered * self.spread(slope)
        dx = dy * self.spread(gamma * inv_std)
        return [dx.cast(operands[1].dtype), *(v.cast(operands[2].dtype) for v in (dgamma, dbeta))]


class RowNorm(Composite):
    """Normalises over the axes from `axis` on, which is also the shape of any weights."""

    axis = param(INTEGER, -1)
    epsilon = param(REAL, 1e-5)

    @property
    def row_axes(self) -> range:
        rank = self.operand_specs[0].rank
        return range(normalize_axes([self.axis], rank)[0], rank)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, *weights = operands
        require_kind(ew.FLOATS, x)
        row = x.shape[self.row_axes.start :]
        for weight in weights:
            if weight.shape != row or weight.dtype.working is not x.dtype.working:
                raise FusecError(f"{x} needs weights of type {Spec(row, x.dtype)}, got {weight}")
        return [x]

    def center(self, x: Tensor) -> Tensor:
        return x

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, *weights = (operand.widen() for operand in operands)
        x = self.center(x)
        y = x * _inverse_root((x * x).reduce(Mean, self.row_axes, keepdims=True), self.epsilon)
        for weight, combine in zip(weights, (ew.Mul, ew.Add), strict=False):
            y = y.apply(combine, weight)
        return [y.cast(self.spec.dtype)]


class LayerNorm(RowNorm):
    """`(x[, gamma[, beta]])`: rows of mean 0 and variance 1, scaled and shifted."""

    name = "nn.layer_norm"
    arity = range(1, 4)

    def center(self, x: Tensor) -> Tensor:
        return x - x.reduce(Mean, self.row_axes, keepdims=True)


class RmsNorm(RowNorm):
    """`(x[, gamma])`: rows divided by their root mean square, and scaled."""

    name = "nn.rms_norm"
    arity = range(1, 3)


OPS = (BatchNorm, BatchNormGrad, LayerNorm, RmsNorm)
