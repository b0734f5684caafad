"""Places a function's ops, knowing which libraries this process can load."""

from xdsl.dialects.func import FuncOp

from fusec.runtime.cpu import blas
from fusec.runtime.cuda import devices
from fusec.transforms import remarks
from fusec.transforms.place import Choices, place


def place_for(function: FuncOp, choices: Choices, target: str) -> list[str]:
    """Places the ops, and returns the reasons why any did not go to their default library."""
    absence = {"cpu": blas.absence, "cuda": devices.blas_absence}.get(target, lambda: None)
    with remarks.collect() as collected:
        place(function, choices, target, absence)
    return list(collected.refusals.values())
