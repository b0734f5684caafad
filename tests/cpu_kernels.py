"""Lowers a function to the CPU's kernels, without running them."""

import numpy as np

import fusec
from fusec.pipelines import LowerToCpu
from fusec.programs.lower import lower


def kernels_of(source, *arguments, lowering=LowerToCpu):
    """Returns the kernels of IR text, or of a function of arrays that are all its inputs."""
    text = source if isinstance(source, str) else fusec.jit(source).ir(*arguments)
    executable = fusec.compile(text).executable
    executable.uses_hints = True
    function, _ = executable.source_for([*map(np.asarray, arguments)])
    return list(lower(function, "profit", lowering()).values())
