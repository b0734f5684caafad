"""Operations across the lanes of a vector, built from shuffles so that their order is fixed."""

from collections.abc import Iterable, Sequence

from xdsl.dialects import vector
from xdsl.dialects.builtin import DenseArrayBase, i64

from fusec.dialects.reducers import Reducer
from fusec.dialects.scalar import Scalar, value_type


def shuffle(first: Scalar, second: Scalar, picks: Iterable[int]) -> Scalar:
    """Returns the picked lanes, counted through the first vector and on into the second."""
    mask = list(picks)
    op = vector.ShuffleOp.create(
        operands=[first.value, second.value],
        result_types=[value_type(first.dtype, len(mask))],
        properties={"mask": DenseArrayBase.from_list(i64, mask)},
    )
    return first.builder.wrap(first.builder.insert(op).results[0], first.dtype)


def lane(value: Scalar, position: int) -> Scalar:
    op = vector.ExtractOp.create(
        operands=[value.value],
        result_types=[value.dtype.scalar_type],
        properties={"static_position": DenseArrayBase.from_list(i64, [position])},
    )
    return value.builder.wrap(value.builder.insert(op).results[0], value.dtype)


def reduce_lanes(value: Scalar, reducer: Reducer, lanes: int = 1) -> Scalar:
    """Combines the lanes pairwise, until as many as `lanes` are left. Both are powers of two."""
    while (half := value.lanes // 2) >= max(lanes, 2):
        low, high = (shuffle(value, value, range(at, at + half)) for at in (0, half))
        value = reducer.combine(low, high)
    return value if value.lanes == lanes else reducer.combine(lane(value, 0), lane(value, 1))


def scan_lanes(value: Scalar, reducer: Reducer, identity: Scalar) -> Scalar:
    """Returns the inclusive scan of the lanes: each combined with all those before it."""
    distance = 1
    while distance < value.lanes:
        picks = (i - distance if i >= distance else value.lanes + i for i in range(value.lanes))
        value = reducer.combine(shuffle(value, identity, picks), value)
        distance *= 2
    return value


def interleave(values: Sequence[Scalar]) -> Scalar:
    """Returns lane 0 of each vector, then lane 1 of each, and so on."""
    lanes, count = values[0].lanes, len(values)
    joined = values[0]
    for value in values[1:]:
        joined = shuffle(joined, value, range(joined.lanes + lanes))
    return shuffle(joined, joined, (i % count * lanes + i // count for i in range(count * lanes)))
