"""Checks a call's feeds against what the model declares."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusec.api.compiled import as_array
from fusec.api.onnx.values import array_of
from fusec.dialects.errors import FusecError
from fusec.dialects.tensors import Spec
from fusec.frontends.onnx.model import Port


def _listed(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _checked(value: Any, port: Port, target: str) -> Any:
    label = f"the input {port.name!r}"
    array: Any = as_array(array_of(value), Spec((), port.dtype), label, target)
    layout = getattr(array, "layout", array)
    if layout.dtype != port.dtype.numpy:
        raise FusecError(f"{label} must be {port.dtype.numpy}, got {layout.dtype}")
    if port.dims is not None and (
        len(port.dims) != len(layout.shape)
        or any(isinstance(d, int) and d != n for d, n in zip(port.dims, layout.shape, strict=True))
    ):
        declared = ", ".join("?" if dim is None else str(dim) for dim in port.dims)
        raise FusecError(f"{label} must have the shape [{declared}], got {list(layout.shape)}")
    return array


def checked_feeds(
    feeds: Mapping[str, Any], required: Sequence[Port], optional: Sequence[Port], target: str
) -> dict[str, Any]:
    """Returns the feeds as arrays, or raises an error that names the input at fault."""
    if not isinstance(feeds, Mapping):
        raise FusecError(f"the feeds must be a dict of arrays, got {type(feeds).__name__}")
    ports = {port.name: port for port in (*required, *optional)}
    names = [port.name for port in required]
    if unknown := [name for name in feeds if name not in ports]:
        raise FusecError(f"there is no input {_listed(unknown)} (there are: {_listed(names)})")
    if missing := [name for name in names if name not in feeds]:
        raise FusecError(f"the feeds lack {_listed(missing)}")
    return {name: _checked(value, ports[name], target) for name, value in feeds.items()}
