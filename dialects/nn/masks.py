"""Dropout, and ReLU with a mask of bits."""

from collections.abc import Sequence

from fusec.dialects.dtypes import BOOL, F64, U32, U64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.sources import Constant
from fusec.dialects.index import ceildiv
from fusec.dialects.nn.activations import Relu
from fusec.dialects.op import FLAG, REAL, optional, param
from fusec.dialects.tensors import Spec

WORD = 32
_GOLDEN_64, _GOLDEN_32 = 0x9E3779B97F4A7C15, 0x9E3779B9


def _mix_64(x: Tensor) -> Tensor:
    """Applies the finaliser of Steele, Lea and Flood's SplitMix."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _mix_32(x: Tensor) -> Tensor:
    """Applies a bijective hash with the constants of Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


class RandomBits(Composite):
    """Random `ui32`s of the declared shape, from an integer seed of rank 0. Not for secrets.

    Each is a hash of the seed and of its row-major position, so it is the same on any target, in
    any layout and at any thread count.
    """

    name = "nn.random_bits"
    declares_type = True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(ew.INTEGERS, operands[0])
        if operands[0].rank:
            raise FusecError(f"the seed must have rank 0, got {operands[0]}")
        return [Spec(self.spec.shape, U32)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        key = _mix_64(operands[0].cast(U64) + _GOLDEN_64)
        position = key.builder.iota(self.spec.size).reshape(self.spec.shape)
        second = (key >> 32).cast(U32)
        if not isinstance(self.spec.size, int) or self.spec.size > 1 << 32:
            second = second + (position >> 32).cast(U32) * _GOLDEN_32
        return [_mix_32(_mix_32(position.cast(U32) ^ key.cast(U32)) + second)]


def check_dropout_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise FusecError(f"the rate must be from 0 to 1, not {rate}")


def drawn(x: Tensor, seed: Tensor, rate: Tensor) -> Tensor:
    """Returns the mask of the elements that dropout keeps. The rate is an `f64`."""
    bits = seed.apply(RandomBits, spec=Spec(x.shape, U32))
    threshold = (rate * (1 << 32)).apply(ew.Round)
    # No ui32 is a threshold that drops everything, so for that the bits are cleared.
    keeps_any = threshold < 1 << 32
    bits = bits & select(keeps_any, bits.like((1 << 32) - 1), 0)
    return bits.apply(ew.GreaterEqual, select(keeps_any, threshold, 1).cast(U32))


def dropped(x: Tensor, mask: Tensor, rate: Tensor) -> Tensor:
    scale = select(rate < 1, 1 / (1 - rate), 0).cast(x.dtype.working)
    return select(mask, x.widen() * scale, 0).cast(x.dtype)


class Dropping(Composite):
    """The rate is a parameter, or else a last operand of rank 0, which is not checked."""

    arity = range(2, 4)
    rate = optional(REAL)

    def check_rate(self, x: Spec, *given: Spec) -> None:
        require_kind(ew.FLOATS, x)
        if len(given) != (self.rate is None) or any(rate.rank for rate in given):
            raise FusecError("takes one rate: a parameter, or a last operand of rank 0")
        if self.rate is not None:
            check_dropout_rate(self.rate)

    def rate_from(self, operands: Sequence[Tensor]) -> Tensor:
        if self.rate is None:
            return operands[2].cast(F64)
        return operands[0].builder.fill(self.rate, F64)


class Dropout(Dropping):
    """`(x, seed)` gives `(y, mask)`. y is `x / (1 - rate)` where the mask is true, and else 0.

    The seed is an integer of rank 0. Outside training y is x, and the mask is true throughout.
    """

    name = "nn.dropout"
    training = param(FLAG, True)

    @property
    def is_idle(self) -> bool:
        return not self.training or self.rate == 0

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, seed, *rate = operands
        self.check_rate(x, *rate)
        if seed.rank or not seed.dtype.is_integer:
            raise FusecError(f"the seed must be an integer of rank 0, got {seed}")
        return [x, Spec(x.shape, BOOL)]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, seed, *_ = operands
        if self.is_idle:
            return [x, x.builder.fill(True, BOOL, x.shape)]
        mask = drawn(x, seed, rate := self.rate_from(operands))
        return [dropped(x, mask, rate), mask]


class DropoutGrad(Dropping):
    """`(dy, mask)` gives dx. Given the seed in place of the mask, it draws the mask again."""

    name = "nn.dropout_grad"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        dy, given, *rate = operands
        self.check_rate(dy, *rate)
        if given.rank or not given.dtype.is_integer:
            require_same(Spec(dy.shape, BOOL), given)
        return [dy]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (dy, given, *_), rate = operands, self.rate_from(operands)
        mask = given if given.dtype is BOOL else drawn(dy, given, rate)
        return [dropped(dy, mask, rate)]


def words_for(x: Spec) -> Spec:
    require_kind(ew.FLOATS, x)
    return Spec((ceildiv(x.size, WORD),), U32)


def _place_values(beside: Tensor) -> Tensor:
    values = tuple(1 << place for place in range(WORD))
    return beside.builder.op(Constant, spec=Spec((WORD,), U32), values=values)


class ReluWithMask(Composite):
    """Gives `(relu(x), words)`. Bit `i % 32` of word `i // 32` is set if element `i` is above 0.

    Words are `ui32`, and elements count in row-major order.
    """

    name = "nn.relu_with_mask"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [operands[0], words_for(operands[0])]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        (x,) = operands
        (count,) = words_for(x.spec).shape
        flat = (x > 0).reshape((x.spec.size,))
        bits = flat.pad_last(count * WORD - x.spec.size, False).reshape((count, WORD))
        return [x.apply(Relu), select(bits, _place_values(x), 0).sum([1])]


class ReluMaskGrad(Composite):
    """`(dy, words)`: dy where the bit is set, else 0."""

    name = "nn.relu_mask_grad"
    arity = 2

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(words_for(operands[0]), operands[1])
        return operands[:1]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, words = operands
        bits = (words.along(0, 2) & _place_values(dy)).reshape((words.shape[0] * WORD,))
        kept = bits.slice([0], [dy.spec.size]).reshape(dy.shape)
        return [select(kept.cast(BOOL), dy, 0)]


OPS = (RandomBits, Dropout, DropoutGrad, ReluWithMask, ReluMaskGrad)
