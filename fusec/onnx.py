"""Runs ONNX models. `InferenceSession` imports the onnx package only to read one."""

from typing import TYPE_CHECKING, Any

from fusec.api.onnx.binding import IOBinding
from fusec.api.onnx.session import InferenceSession
from fusec.api.onnx.values import OrtValue

if TYPE_CHECKING:
    from fusec.api.onnx.backend import Backend

__all__ = ["Backend", "IOBinding", "InferenceSession", "OrtValue"]


def _load(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module 'fusec.onnx' has no attribute '{name}'")
    from fusec.api.onnx.backend import Backend

    return Backend


if not TYPE_CHECKING:
    __getattr__ = _load
