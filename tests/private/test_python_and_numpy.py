"""The internals of CPython and NumPy are as `fusec._private` takes them to be."""

import ctypes
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fusec._private import cpython, numpy


def test_a_lock_knows_its_holder():
    with (lock := threading.RLock()), ThreadPoolExecutor() as pool:
        assert cpython.is_held_by_caller(lock)
        assert not pool.submit(cpython.is_held_by_caller, lock).result()


def code_of(body):
    exec(f"def f(a, b):\n {body}", scope := {})
    return scope["f"].__code__


@pytest.mark.parametrize(
    ("body", "fact", "value"),
    [
        ("return [g(x).y for x in a]", "names", {"g"}),
        ("return a.x + b.y()", "attributes", {"x", "y"}),
        ("return a is b", "compares_names", True),
        ("return a is None", "compares_identities", False),
        ("return type(a) is b", "compares_names", False),
        ("try: a()\n except E: pass", "has_handlers", True),
        ("try: a()\n except: pass", "has_handlers", True),
        ("try: a()\n finally: b()", "has_handlers", False),
        ("class C: pass", "obstacle", "defines a class"),
        ("global g; del g", "obstacle", "deletes a global"),
        (
            "for _ in a:\n  try: b()\n  except: pass",
            "obstacle",
            "has a loop and catches every exception",
        ),
    ],
)
def test_the_instructions_show(body, fact, value):
    assert getattr(cpython.facts_of(code_of(body)), fact) == value


def test_a_frame_shows_what_it_is_in_the_middle_of():
    questions = {
        "callee": cpython.is_loading_callee,
        "owner": cpython.is_loading_owner,
        "attribute": cpython.is_loading_attribute,
        "update": cpython.is_updating_in_place,
    }
    seen = []

    class Spy:
        def note(self, *_):
            frame = cpython.get_frame(1)
            seen.append({name for name, ask in questions.items() if ask(frame)})
            return self

        __getattr__ = __add__ = __iadd__ = note

        def __call__(self):
            pass

    x = Spy()
    x.a.b()
    x = x + 1
    x += 1
    hasattr(x, "c")
    assert [each - {"callee"} for each in seen] == [
        {"attribute", "owner"},
        {"attribute"},
        set(),
        {"update"},
        set(),
    ]
    assert ["callee" in each for each in seen[:4]] == [False, True, False, False]


def test_numpy_s_marker_of_an_argument_that_was_left_out():
    assert inspect.signature(np.sum).parameters["keepdims"].default is numpy.NO_VALUE


def test_numpy_s_private_errors_count_as_the_class_that_they_extend():
    with pytest.raises(TypeError) as raised:
        np.add(1.5, 1, out=np.zeros((), int))
    assert type(raised.value) is not TypeError and numpy.public_class(raised.value) is TypeError
    assert numpy.public_class(KeyError()) is KeyError


def field(thing, word, kind=ctypes.c_int64, offset=0):
    return kind.from_address(id(thing) + 8 * word + offset).value


def test_the_layout_of_an_object_and_of_a_native_function():
    assert field(1.5, cpython.TYPE_WORD) == id(float)
    assert field(1.5, cpython.HEADER_WORDS, ctypes.c_double) == 1.5
    flags_of = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(
        ("PyCFunction_GetFlags", ctypes.pythonapi)
    )
    assert flags_of(divmod) == cpython.METH_FASTCALL


@pytest.mark.parametrize("is_writeable", [False, True])
def test_the_layout_of_an_array_and_of_its_dtype(is_writeable):
    x = np.zeros((4, 6), np.dtype("f4").newbyteorder())[1:, ::2]
    x.flags.writeable = is_writeable
    words = {each.name: cpython.HEADER_WORDS + each for each in numpy.NumpyArray}
    addresses = [field(x, words[name]) for name in ("DATA", "BASE", "DTYPE")]
    assert addresses == [x.ctypes.data, id(x.base), id(x.dtype)]
    assert field(x, words["RANK"], ctypes.c_int32) == 2
    for name, expected in ("SHAPE", x.shape), ("STRIDES", x.strides):
        assert tuple((ctypes.c_int64 * 2).from_address(field(x, words[name]))) == expected
    assert bool(field(x, words["FLAGS"], ctypes.c_int32) & numpy.WRITEABLE_FLAG) == is_writeable
    assert field(x.dtype, cpython.HEADER_WORDS) == id(np.float32)
    order = field(x.dtype, cpython.HEADER_WORDS + 1, ctypes.c_char, numpy.BYTE_ORDER_OFFSET)
    assert order.decode() == x.dtype.byteorder


def test_the_functions_of_numpy_s_c_api():
    word, thing = ctypes.c_int64, ctypes.py_object
    new = ctypes.PYFUNCTYPE(thing, thing, thing, *[word] * 6)
    set_base = ctypes.PYFUNCTYPE(ctypes.c_int, thing, thing)
    base, shape = np.arange(3.0), (word * 1)(2)
    for stolen in (base, base.dtype):
        ctypes.pythonapi.Py_IncRef(thing(stolen))
    layout = 1, ctypes.addressof(shape), 0, base.ctypes.data, 0, 0
    view = new(numpy.api_function(numpy.NEW_FROM_DESCR))(np.ndarray, base.dtype, *layout)
    assert set_base(numpy.api_function(numpy.SET_BASE_OBJECT))(view, base) == 0
    assert view.tolist() == [0, 1] and view.base is base


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_the_functions_of_numpy_s_random_c_api(make):
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    fill = prototype(numpy.random_function("random_standard_uniform_fill"))
    generator, out = make(0), np.zeros(3)
    fill(numpy.bit_generator_address(generator), len(out), out.ctypes.data)
    assert [*out, generator.random()] == [*make(0).random(4)]
    assert numpy.random_function("no_such_function") is None
