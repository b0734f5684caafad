"""`np.einsum`."""

from typing import Any

import numpy as np

from fusec.frontends.einsum import einsum as summed_products
from fusec.frontends.tracing.operands import aligned, as_tensor, common_type, deliver
from fusec.frontends.tracing.registry import implements


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    dtype = common_type(*operands, weak=False)
    tensors = [as_tensor(operand, dtype) for operand in operands]
    return deliver(summed_products(subscripts, tensors, aligned), None)
