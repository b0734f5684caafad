"""The `options` of `torch.compile`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fusec.dialects.errors import FusecError

_PLACE = "torch.compile"


@dataclass(frozen=True)
class Options:
    explain: bool = False
    freeze: bool = False
    mlir_dir: str | os.PathLike[str] | None = None
    products: str = "auto"


def read_options(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    for name in given:
        if name not in known:
            raise FusecError(f"unknown option '{name}' (there are: {', '.join(known)})", _PLACE)
    options = Options(**given)
    for name, is_valid, wanted in (
        ("explain", isinstance(options.explain, bool), "True or False"),
        ("freeze", isinstance(options.freeze, bool), "True or False"),
        ("mlir_dir", isinstance(options.mlir_dir, str | os.PathLike | None), "a path"),
        ("products", options.products in ("auto", "fusec", "torch"), "'auto', 'fusec' or 'torch'"),
    ):
        if not is_valid:
            raise FusecError(f"the option '{name}' must be {wanted}, not {given[name]!r}", _PLACE)
    return options
