"""`fusec.onnx.OrtValue`, and arrays for the memory that callers describe in onnxruntime's ways."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from fusec.dialects import dtypes
from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.frontends.onnx.model import TYPE_CODES, Port, element_type


def _dtype_of(stated: Any) -> DType:
    """Returns the type for a NumPy type, or for a number in `TensorProto.DataType`."""
    if isinstance(stated, int):
        return element_type(stated)
    try:
        return dtypes.BY_NUMPY_NAME[np.dtype(stated).name]
    except (KeyError, TypeError):
        raise FusecError(f"a tensor cannot have elements of type {stated}") from None


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise FusecError(
            f"only the CPU's memory can be bound or wrapped, not that of {device_type!r};"
            " give a GPU's arrays to run()"
        )


def array_at(address: int, shape: Sequence[int], stated_type: Any, owner: object = None) -> Array:
    """Returns the row-major array at an address. It keeps the memory's owner alive."""
    dtype = _dtype_of(stated_type).numpy
    if min(shape, default=0) < 0:
        raise FusecError(f"a shape cannot have negative sizes, got {list(shape)}")
    if 0 in shape:
        return np.empty(shape, dtype)
    if not address:
        raise FusecError("a buffer's address cannot be null")
    interface = {"data": (address, False), "shape": (*shape,), "typestr": f"u{dtype.itemsize}"}
    memory = SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner)
    return np.asarray(memory).view(dtype)


class OrtValue:
    """A tensor in the CPU's memory, with the methods of onnxruntime's class of this name."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        """Returns a value that shares the array's memory, if that is row-major."""
        require_cpu(device_type)
        if not isinstance(array, np.ndarray):
            raise FusecError(f"expected a NumPy array, got {type(array).__name__}")
        _dtype_of(array.dtype)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(shape, _dtype_of(element_type).numpy))

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def update_inplace(self, data: Any) -> None:
        own, new = self._array, np.asarray(array_of(data))
        if (new.dtype, new.shape) != (own.dtype, own.shape):
            raise FusecError(f"{described(own)} cannot be updated from {described(new)}")
        own[...] = new

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return TYPE_CODES[_dtype_of(self._array.dtype)]

    def data_type(self) -> str | None:
        return Port("", _dtype_of(self._array.dtype), None).type

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False


def described(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def is_ort_value(value: object) -> bool:
    """Returns whether the value is ours or onnxruntime's, which need not be installed."""
    return type(value) is not np.ndarray and hasattr(value, "ortvalue_from_numpy")


def array_of(value: Any) -> Any:
    """Returns the array in the memory of either library's OrtValue, and anything else as it is."""
    if isinstance(value, OrtValue):
        return value.numpy()
    if not is_ort_value(value):
        return value
    if not value.is_tensor():
        raise FusecError(f"an OrtValue must be a tensor, got {value.data_type()}")
    require_cpu(value.device_name().lower())
    return array_at(value.data_ptr(), value.shape(), value.element_type(), owner=value)
