"""Looks into what `fusec.compile` has made of a function, at the sizes of one call."""

import numpy as np
from support import as_tuple

from fusec.dialects import host
from fusec.dialects.function import substitute_sizes
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import spec_of
from fusec.pipelines import ScheduleForCpu
from fusec.programs.lower import lower
from fusec.transforms.reference import evaluate_concrete


def schedule(compiled, *arrays):
    """Returns the kernels of a call, and the elements in its largest tensor or local."""
    function, sizes = compiled.executable.source_for(arrays)
    kernels = list(lower(function, compiled.executable.policy, ScheduleForCpu()).values())
    counts = [spec_of(op.result).size for op in function.walk() if isinstance(op, host.Alloc)]
    return kernels, max(evaluate(count, sizes) for count in counts)


def check_against_reference(compiled, *arrays):
    function, _ = compiled.executable.source_for(arrays)
    substitute_sizes(function, compiled.executable.bind(arrays))
    with np.errstate(all="ignore"):
        expected = evaluate_concrete(function, arrays)
    for got, wanted in zip(as_tuple(compiled(*arrays)), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
