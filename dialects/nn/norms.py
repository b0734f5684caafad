"""Norms over each row of a tensor, and their gradients, which can work the statistics out again."""

from collections.abc import Sequence
from typing import ClassVar

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Composite, Mean
from fusec.dialects.index import Indices, exact_quotient, product
from fusec.dialects.op import INTEGER, REAL, param
from fusec.dialects.tensors import Spec, normalize_axes


def inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return 1 / (x + epsilon).sqrt()


def row_statistics(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the mean and inverse standard deviation, in ops that merge with a norm's own."""
    mean = (x := x.widen()).reduce(Mean, axes, keepdims=True)
    centered = x - mean
    return mean, inverse_root((centered * centered).reduce(Mean, axes, keepdims=True), epsilon)


class Normalizing(Composite):
    """Except in a group norm, a row is the axes from `axis` on, and weights have its shape."""

    centers: ClassVar[bool] = True
    axis = param(INTEGER, -1)
    epsilon = param(REAL, 1e-5)

    @property
    def x_spec(self) -> Spec:
        return self.operand_specs[0]

    @property
    def first_axis(self) -> int:
        return normalize_axes([self.axis], self.x_spec.rank)[0]

    @property
    def view(self) -> Indices:
        """The shape in which rows and weights are whole axes."""
        return self.x_spec.shape

    @property
    def row_axes(self) -> Sequence[int]:
        return range(self.first_axis, len(self.view))

    @property
    def weight_axes(self) -> Sequence[int]:
        return self.row_axes

    @property
    def weight_shape(self) -> Indices:
        return self.view[self.first_axis :]

    def check_weights(self, *weights: Spec) -> None:
        x = self.x_spec
        require_kind(ew.FLOATS, x)
        wanted = Spec(self.weight_shape, x.dtype)
        for weight in weights:
            if weight.shape != wanted.shape or weight.dtype.working is not x.dtype.working:
                raise FusecError(f"{x} needs weights of type {wanted}, got {weight}")

    def spread(self, weight: Tensor) -> Tensor:
        axes, view = self.weight_axes, self.view
        return weight.widen().reshape(
            [view[a] if a in axes else 1 for a in range(axes[0], len(view))]
        )

    def row_mean(self, x: Tensor) -> Tensor:
        return x.reduce(Mean, self.row_axes, keepdims=True)

    def normalized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the normalised x in the shape `view`, and the inverse standard deviation."""
        x = x.widen().reshape(self.view)
        if self.centers:
            x = x - self.row_mean(x)
        inv_std = inverse_root(self.row_mean(x * x), self.epsilon)
        return x * inv_std, inv_std


class Norm(Normalizing):
    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_weights(*operands[1:])
        return operands[:1]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, *weights = operands
        y, _ = self.normalized(x)
        for weight, combine in zip(weights, (ew.Mul, ew.Add), strict=False):
            y = y.apply(combine, self.spread(weight))
        return [y.reshape(x.shape).cast(x.dtype)]


class NormGrad(Normalizing):
    arity: ClassVar[int | range] = 3

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        dy, x, gamma, *saved = operands
        require_same(dy, x)
        self.check_weights(gamma)
        shape = tuple(1 if axis in self.row_axes else n for axis, n in enumerate(self.view))
        if saved and [(s.shape, s.dtype.working) for s in saved] != [(shape, x.dtype.working)] * 2:
            raise FusecError(f"{x} needs a mean and an inv_std of type {Spec(shape, x.dtype)}")
        return [x, *[gamma] * (1 + self.centers)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, x, gamma, *saved = operands
        dy = dy.widen().reshape(self.view)
        if saved:
            mean_of_x, inv_std = (each.widen() for each in saved)
            normalized = (x.widen().reshape(self.view) - mean_of_x) * inv_std
        else:
            normalized, inv_std = self.normalized(x)
        weights = self.spread(gamma)
        scaled, terms = dy * weights, [dy * normalized, dy][: 1 + self.centers]
        if alike := [axis for axis in self.row_axes if axis not in self.weight_axes]:
            # Sums over all that shares a weight serve both the row's means and the totals.
            terms = [each.sum(alike, keepdims=True) for each in terms]
            count = product(self.view[axis] for axis in self.row_axes)
            slope, *mean = ((t * weights).sum(self.row_axes, True) / count for t in terms)
        else:
            slope, *mean = map(self.row_mean, [scaled * normalized, scaled][: len(terms)])
        dx = ((scaled - mean[0] if mean else scaled) - normalized * slope) * inv_std
        others = [axis for axis in range(len(self.view)) if axis not in self.weight_axes]
        totals = [each.sum(others) for each in terms]
        return [
            dx.reshape(x.shape).cast(x.dtype),
            *(t.reshape(gamma.shape).cast(gamma.dtype) for t in totals),
        ]


class InGroups(Normalizing):
    """The channels lie along `axis`. A row is one group of them, in one sample along axis 0."""

    axis = param(INTEGER, 1)
    groups = param(INTEGER)

    @property
    def view(self) -> Indices:
        shape, axis = self.x_spec.shape, self.first_axis
        each = exact_quotient(shape[axis], self.groups) if self.groups > 0 else None
        if axis == 0 or each is None:
            raise FusecError(f"axis {axis} of {self.x_spec} cannot form {self.groups} groups")
        return (*shape[:axis], self.groups, each, *shape[axis + 1 :])

    @property
    def row_axes(self) -> Sequence[int]:
        return [axis for axis in range(1, len(self.view)) if axis != self.first_axis]

    @property
    def weight_axes(self) -> Sequence[int]:
        return self.first_axis, self.first_axis + 1

    @property
    def weight_shape(self) -> Indices:
        return (self.groups * self.view[self.first_axis + 1],)


class LayerNorm(Norm):
    """`(x[, gamma[, beta]])`: rows of mean 0 and variance 1, scaled and shifted."""

    name = "nn.layer_norm"
    arity = range(1, 4)


class RmsNorm(Norm):
    """`(x[, gamma])`: rows divided by their root mean square, and scaled."""

    name = "nn.rms_norm"
    arity = range(1, 3)
    centers = False


class GroupNorm(InGroups, Norm):
    """`(x[, gamma[, beta]])`: groups of mean 0 and variance 1, scaled and shifted by channel."""

    name = "nn.group_norm"
    arity = range(1, 4)


class LayerNormGrad(NormGrad):
    """`(dy, x, gamma[, mean, inv_std])` gives `(dx, dgamma, dbeta)`.

    Statistics that are given have x's shape, with 1 for the axes of a row.
    """

    name = "nn.layer_norm_grad"
    arity = range(3, 6)


class RmsNormGrad(NormGrad):
    """`(dy, x, gamma)` gives `(dx, dgamma)`."""

    name = "nn.rms_norm_grad"
    centers = False


class GroupNormGrad(InGroups, NormGrad):
    """`(dy, x, gamma[, mean, inv_std])` gives `(dx, dgamma, dbeta)`.

    Statistics that are given have x's shape with the channels split into groups, and 1 for the
    axes of a row.
    """

    name = "nn.group_norm_grad"
    arity = range(3, 6)


OPS = (LayerNorm, RmsNorm, GroupNorm, LayerNormGrad, RmsNormGrad, GroupNormGrad)
