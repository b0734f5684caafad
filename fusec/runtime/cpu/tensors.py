"""Reads torch's tensors in native code, through DLPack's C exchange interface."""

import ctypes
from enum import auto
from functools import cache
from importlib import import_module

import numpy as np

from fusec._private.cpython import HEADER_WORDS, TYPE_WORD
from fusec.dialects.dtypes import BF16, I8, DType
from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Fields, Variable, Word, subroutine
from fusec.runtime.cpu.state import Argument, integer_in
from fusec.runtime.matching import Flag

CPU, CUDA = 1, 2
"""DLPack's types of device."""
_TYPE_CODES, _BFLOAT = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}, 4
_MAJOR_VERSION = 1
_READ_TENSOR = 5
"""The word of the exchange interface that holds `dltensor_from_py_object_no_sync`."""
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DlTensor(Fields):
    DATA = auto()
    DEVICE = auto()
    RANK_AND_TYPE = auto()
    SHAPE = auto()
    STRIDES = auto()
    OFFSET = auto()


class _Torch(Fields):
    """What the native code needs of torch. It is all zeros until `enable` has been called."""

    READ = auto()
    KEYS_WORD = auto()
    UNUSUAL_KEYS = auto()
    IS_GRAD_ENABLED = auto()
    REQUIRES_GRAD = auto()
    DTYPE = auto()
    INT8 = auto()
    UINT8 = auto()
    TENSOR_TYPE = auto()
    """It comes last, since another thread takes it to mean that the rest is there."""


TORCH = np.zeros(len(_Torch), np.int64)
_ATTRIBUTES = "requires_grad", "dtype"


def _reader_of(tensor_type: type) -> int:
    """Returns the address of the function that describes a tensor, or 0 if there is none."""
    capsule = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    try:
        interface = _capsule_pointer(capsule, b"dlpack_exchange_api")
    except ValueError:
        return 0
    if ctypes.c_uint32.from_address(interface).value != _MAJOR_VERSION:
        return 0
    return ctypes.c_int64.from_address(interface + _READ_TENSOR * WORD_BYTES).value


@cache
def enable() -> bool:
    """Lets every entry read tensors from now on, or returns False if this torch does not allow it.

    It imports torch.
    """
    from fusec._private.torch import unusual_keys

    torch = import_module("torch")
    if not (read := _reader_of(torch.Tensor)) or (keys := unusual_keys()) is None:
        return False
    objects = torch.is_grad_enabled, *_ATTRIBUTES, torch.int8, torch.uint8, torch.Tensor
    TORCH[:] = read, *keys, *map(id, objects)
    return True


def kind_of(dtype: DType, device_type: int, ordinal: int = 0) -> int:
    """Returns the `Argument.TYPE` of such a tensor. No object's address is so high."""
    code = _BFLOAT if dtype is BF16 else _TYPE_CODES[dtype.kind]
    return (1 << 16 | dtype.numpy.itemsize * 8 << 8 | code) << 32 | ordinal << 8 | device_type


@subroutine
def describe(code: Code, torch: Word, value: Word, record: Word) -> Word:
    """Fills in an `Argument`, and returns 0 if torch raises an error."""
    given = code.stack_words(len(_DlTensor))
    with code.when(code.call(torch[_Torch.READ], value, given) & 0xFFFFFFFF):
        code.return_(0)
    device = given.at(_DlTensor.DEVICE).read_narrow(8) | given[_DlTensor.DEVICE] >> 32 << 8
    record[Argument.TYPE] = given[_DlTensor.RANK_AND_TYPE] >> 32 << 32 | device
    record[Argument.RANK] = given.at(_DlTensor.RANK_AND_TYPE).read_narrow(32)
    record[Argument.DATA] = given[_DlTensor.DATA] + given[_DlTensor.OFFSET]
    record[Argument.SHAPE] = given[_DlTensor.SHAPE]
    record[Argument.STRIDES] = given[_DlTensor.STRIDES]
    record[Argument.FLAGS] = Flag.WRITEABLE
    return code.word(1)


def is_grad_enabled(code: Code, torch: Word) -> Word:
    is_enabled = Variable(code, 1)
    with code.when(torch[_Torch.TENSOR_TYPE]):
        answer = code.call("PyObject_CallNoArgs", torch[_Torch.IS_GRAD_ENABLED])
        is_enabled.set(integer_in(code, answer))
    return is_enabled.get()


@subroutine
def describe_if_plain(
    code: Code, torch: Word, value: Word, record: Word, is_grad_enabled: Word
) -> Word:
    """Describes a tensor whose memory is all there is to it, and returns whether this is one."""
    with code.when(torch[_Torch.TENSOR_TYPE].equals(0)):
        code.return_(0)
    type_ = value[TYPE_WORD]
    is_tensor = code.call("PyType_IsSubtype", type_, torch[_Torch.TENSOR_TYPE]) & 0xFFFFFFFF
    with code.when(is_tensor.equals(0)):
        code.return_(0)
    with code.when(value[HEADER_WORDS][torch[_Torch.KEYS_WORD]] & torch[_Torch.UNUSUAL_KEYS]):
        code.return_(0)
    with code.when(is_grad_enabled):
        requires_grad = code.call("PyObject_GetAttr", value, torch[_Torch.REQUIRES_GRAD])
        with code.when(integer_in(code, requires_grad)):
            code.return_(0)
    with code.when(describe(code, torch, value, record).equals(0)):
        code.return_(0)
    with code.when(record[Argument.DATA].equals(0)):  # It is empty, or its storage has been freed.
        code.return_(0)
    # torch also gives DLPack's 8-bit integers for its narrower ones, such as uint4.
    with code.when((record[Argument.TYPE] >> 33).equals(kind_of(I8, CPU) >> 33)):
        code.call("Py_DecRef", dtype := code.call("PyObject_GetAttr", value, torch[_Torch.DTYPE]))
        code.return_(dtype.equals(torch[_Torch.INT8]) | dtype.equals(torch[_Torch.UINT8]))
    return code.word(1)
