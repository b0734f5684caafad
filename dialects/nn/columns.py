"""An image's windows as the columns of a matrix, and back.

Images are `[batch, channels, *space]`, and columns `[batch, channels, taps, windows]` in any shape.
"""

from collections.abc import Sequence

from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, narrowed
from fusec.dialects.index import Indices, product
from fusec.dialects.nn.windowed import Axis, padded, windows


def _taps_first(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Returns the windows of a padded tensor, with the axes within a window before the others."""
    count, first = len(axes), x.rank - len(axes)
    unpadded = [axis._replace(length=axis.padded, before=0, after=0) for axis in axes]
    order = [*range(first), *range(x.rank, x.rank + count), *range(first, x.rank)]
    return windows(x, unpadded).transpose(order)


def image_to_columns(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    return _taps_first(padded(x, list(axes), 0), axes)


def columns_to_image(x: Tensor, planes: Indices, axes: Sequence[Axis]) -> Tensor:
    """Returns the sum of the windows, each in its place. `planes` is the batch and the channels."""
    frame = [axis.padded for axis in axes]
    targets = _taps_first(x.builder.iota(product(frame)).reshape(frame), axes)
    rows = moved(x.widen().reshape((*planes, targets.spec.size)), 2, 0)
    totals = rows.apply(ScatterAdd, targets.reshape([targets.spec.size]), length=product(frame))
    image = moved(totals, 0, 2).reshape((*planes, *frame))
    for number, axis in enumerate(axes):
        image = narrowed(image, 2 + number, axis.before, axis.length)
    return image.cast(x.dtype)
