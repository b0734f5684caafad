"""Folds a quantiser's scale into the integer product whose result it alone reads.

    quantize(sums * scale + bias, s) = quantize(sums * (scale / s) + bias / s, 1)

This is how ONNX defines `QLinearConv`. It spares a division, which would take as long as the sums
of a short product do.
"""

from typing import NamedTuple

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.nn.quantization import Quantize
from fusec.dialects.placement import is_plain
from fusec.transforms.parameters.affine import Term, composed, factor_of, step_of
from fusec.transforms.parameters.scaling import sole_reader
from fusec.transforms.simplify import uniform_value


class Requantization(NamedTuple):
    skipped: list[GraphOp]
    """The product and the ops after it, whose results are no longer needed."""
    quantizer: Quantize
    scale: Array
    shift: Array


def requantization(product: GraphOp, scale: Array) -> Requantization | None:
    """Returns the scale and shift from a product's integer sums to its quantiser's levels.

    Constant scales and shifts may lie between the two, as a bias or a batch norm does.
    """
    terms, dtype, rank = [Term(True, scale)], product.spec.dtype, product.spec.rank
    for operand in product.operands[2:]:
        if (bias := factor_of(operand, rank)) is None:
            return None
        terms.append(Term(False, np.moveaxis(bias, -1, 1)))
    skipped = [product]
    while (reader := sole_reader(skipped[-1])) is not None and is_plain(reader):
        step = step_of(reader, skipped[-1].result)
        if step is None or any(result.uses for result in step.op.results[1:]):
            break
        terms += step.terms
        skipped.append(step.op)
    if not isinstance(reader, Quantize) or not is_plain(reader) or dtype is not dtype.working:
        return None
    level = uniform_value(reader.operands[1])
    if not level or reader.operand_specs[1].dtype is not dtype:
        return None
    with np.errstate(all="ignore"):
        terms.append(Term(True, np.full((1,) * rank, 1 / level)))
        scale, shift = (x.astype(dtype.numpy) for x in composed(terms, rank))
    is_normal = np.isfinite(scale) & (abs(scale) >= np.finfo(dtype.numpy).tiny)
    is_in_range = is_normal.all() and np.isfinite(shift).all()
    return Requantization(skipped, reader, scale, shift) if is_in_range else None
