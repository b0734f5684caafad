"""A matrix times its own transpose computes one side of the diagonal."""

import numpy as np
import pytest
from cpu_kernels import kernels_of
from support import assert_same

import fusec
from fusec.dialects import loop
from fusec.pipelines import ScheduleForCpu
from fusec.targets.cpu.schedule.contraction import contractions_in

CASES = {
    "rows": (lambda x: x @ x.T, (301, 150), "f8", True),
    "columns": (lambda x: (y := x - 1).T @ y * 2, (131, 263), "f4", True),
    "batch": (lambda x: np.einsum("bik,bjk->bij", x, x), (2, 259, 130), "f8", True),
    "shifted": (lambda x: x[1:] @ x[:-1].T, (301, 150), "f8", False),
    "reversed": (lambda x: x @ x[:, ::-1].T, (301, 150), "f8", False),
    "squared": (lambda x: x @ x, (270, 270), "f8", False),
    "few terms": (lambda x: x @ x.T, (301, 20), "f8", False),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_symmetric_product_skips_rows(name):
    function, shape, dtype, is_halved = CASES[name]
    x = np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)
    kernels = kernels_of(function, x, lowering=ScheduleForCpu)
    (product,) = (each for kernel in kernels for each in contractions_in(kernel))
    assert isinstance(product.nest.parent_op(), loop.If) == is_halved
    jitted = fusec.jit(function)
    for given in x, np.concatenate([x, x]) if is_halved else x:
        assert_same(jitted(given), function(given))
