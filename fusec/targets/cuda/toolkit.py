"""The one place where the CUDA packages are imported."""

import sys
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.extras import install_command


def _missing(cause: str) -> FusecError:
    return FusecError(f"the CUDA target needs numba-cuda ({cause}); run: {install_command('cuda')}")


def load(name: str) -> Any:
    """Imports a module of numba-cuda, or of the NVIDIA bindings that it depends on."""
    # numba-cuda still refers to this name, which NumPy 2.5 has removed. It does so in a module
    # that it imports late, so the name is needed even if the user has imported numba.cuda.
    vars(np).setdefault("row_stack", np.vstack)
    if name in sys.modules:
        return sys.modules[name]
    if find_spec("numba_cuda") is None:
        raise _missing("it is not installed")
    try:
        return import_module(name)
    except ImportError as error:
        raise _missing(str(error)) from None


def numba_cuda() -> Any:
    return load("numba.cuda")


def is_simulated() -> bool:
    """Returns whether NUMBA_ENABLE_CUDASIM has put numba's simulator in place of the GPU."""
    return bool(import_module("numba").config.ENABLE_CUDASIM)


@cache
def versions() -> tuple[object, ...]:
    compilers = (load(f"cuda.bindings.{name}").version() for name in ("nvvm", "nvjitlink"))
    return version("numba-cuda"), *compilers
