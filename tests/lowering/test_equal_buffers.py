"""A value that is both returned as a copy and read by a later kernel is stored once."""

import numpy as np
import pytest
from cpu_kernels import kernels_of
from support import assert_close

import fusec
from fusec.dialects import loop
from fusec.pipelines import ScheduleForCpu

TEXT = """
!t = tensor<700x200xf32>
func.func @main(%x: !t, %w: tensor<200x200xf32>) -> (!t, !t) {
  %y = graph.matmul %x, %w
  %saved = graph.copy %y {order = ORDER}
  %mean = graph.mean %y {axes = [0]}
  %centred = graph.sub %y, %mean
  func.return %saved, %centred : !t, !t
}"""


@pytest.mark.parametrize(("order", "stores"), [("[0, 1]", 1), ("[1, 0]", 2)])
def test_a_saved_product_is_stored_once_if_its_layout_is_the_same(order, stores, normal):
    text, x, w = TEXT.replace("ORDER", order), normal(700, 200), normal(200, 200)
    saved, centred = fusec.compile(text)(x, w)
    assert_close(saved, y := x.astype(np.float64) @ w, 1e-4)
    assert_close(centred, y - y.mean(0), 1e-4)
    kernels = kernels_of(text, x, w, lowering=ScheduleForCpu)
    (product,) = (k for k in kernels if any(getattr(op, "lanes", None) for op in k.walk()))
    floats = [b for b in loop.written_buffers(product) if loop.element_of(b).bits == 32]
    assert sum(b in product.body.args for b in floats) == stores
