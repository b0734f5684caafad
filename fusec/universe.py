"""Registers fusec with xDSL, so that stock `xdsl-opt` has its dialects, passes and targets."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from xdsl.universe import Universe

from fusec.dialects.parsing import DIALECTS
from fusec.pipelines import PASSES


def _target(name: str) -> Callable[[], Any]:
    return lambda: getattr(import_module("fusec.targets.printing"), name)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


UNIVERSE = Universe(
    all_dialects=DIALECTS,
    all_passes={each.name: _constant(each) for each in PASSES},
    all_targets={
        "llvm-ir": _target("LlvmTarget"),
        "asm": _target("AssemblyTarget"),
        "numba": _target("NumbaTarget"),
        "numba-cuda": _target("NumbaCudaTarget"),
        "ptx": _target("PtxTarget"),
    },
)
