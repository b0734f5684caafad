"""Masked stores that narrow and masked loads that widen, at every length of a last vector.

LLVM merges a conversion into the move beside it, and has lost it where it knew the mask.
"""

import ctypes
import itertools
import re

import numpy as np
import pytest
from guard_pages import guarded
from support import assert_same

from fusec.dialects import loop
from fusec.dialects.dtypes import BY_NAME
from fusec.dialects.index import variable
from fusec.dialects.scalar import ScalarBuilder, value_type
from fusec.dialects.target import set_target
from fusec.lowering.math.expand import expand_math
from fusec.targets.cpu import engine
from fusec.targets.cpu.codegen import assembly
from fusec.targets.cpu.description import default_cpu
from fusec.targets.cpu.emitter.kernel import llvm_ir_of

PAIRS = [
    *itertools.combinations(["i64", "i32", "i16", "i8"], 2),
    *[("f64", "f32"), ("f32", "f16"), ("f32", "bf16"), ("f32", "i8"), ("f64", "i16")],
]
ROW = 80
EVERY_TAIL = [(lanes, tail) for lanes in (2, 4, 8, 16, 32, 64) for tail in range(1, lanes)]
SOME_TAILS = [(lanes, tail) for lanes, tail in EVERY_TAIL if tail in (1, 2, 9, 17, 33, lanes - 1)]


def moves(source, target, cases):
    """A kernel that converts one vector for each case, which gives its places and its masks."""
    source, target = BY_NAME[source], BY_NAME[target]
    kernel = loop.new_kernel("moves", [source, target])
    set_target(kernel, default_cpu())
    kernel.grid = loop.pairs({"task": 1})
    scalars, (read, written) = ScalarBuilder(kernel.body), kernel.body.args
    for lanes, load, store in cases:
        load = load | {"at": load["at"] + variable("task")}  # Or LLVM would hoist the conversion.
        value = scalars.insert(loop.Load.make([read], [value_type(source, lanes)], **load)).result
        converted = scalars.wrap(value).cast(target).value
        scalars.insert(loop.Store.make([converted, written], **store))
    expand_math(kernel)
    return kernel


def run(kernel, *arrays):
    text = llvm_ir_of(kernel, "SYMBOL")
    address = engine.address_of(engine.request(text, lambda name: text.replace("SYMBOL", name)))
    frame, parameters = np.array([x.ctypes.data for x in arrays]), np.arange(len(arrays))
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
    prototype(address)(frame.ctypes.data, parameters.ctypes.data, 0, 1, 0)


def first_lanes(count):
    return (count - 1 - loop.LANE,)


def narrowing(wide, narrow, tails):
    """Each tail, forwards and backwards, in a row of its own. It gives their places too."""
    cases, places = [], []
    for row, ((lanes, tail), step) in enumerate(itertools.product(tails, (1, -1))):
        start = ROW * row + (8 if step == 1 else 70)
        store = {"at": start + step * loop.LANE, "when": first_lanes(tail)}
        cases.append((lanes, {"at": row + loop.LANE}, store))
        places.append(start + step * np.arange(tail))
    return moves(wide, narrow, cases), places


@pytest.mark.parametrize(("wide", "narrow"), PAIRS)
def test_every_store_of_a_tail_has_a_mask_with_avx_512(wide, narrow, compile_for):
    compile_for("sapphirerapids" if narrow in ("f16", "i16") else "cascadelake")
    listing = assembly(llvm_ir_of(narrowing(wide, narrow, SOME_TAILS)[0], "kernel"))
    stores = re.findall(r"^\t(?!call|lea)\w+\t.*, (\S*\(.*\))( \{%k\d\})?$", listing, re.MULTILINE)
    masks = [mask for place, mask in stores if not re.search("%r[sb]p", place)]
    assert len(masks) >= 2 * len(SOME_TAILS) and all(masks)


@pytest.mark.parametrize(("wide", "narrow"), PAIRS)
def test_a_narrowing_store_keeps_to_its_lanes(wide, narrow):
    kernel, places = narrowing(wide, narrow, EVERY_TAIL)
    x = (np.arange(len(places) + 64) % 50 + 1).astype(BY_NAME[wide].numpy)
    actual, expected = np.full((2, ROW * len(places)), 77, BY_NAME[narrow].numpy)
    for row, filled in enumerate(places):
        expected[filled] = x[row : row + len(filled)]
    run(kernel, x, actual)
    assert_same(actual, expected)


@pytest.mark.parametrize(("wide", "narrow"), PAIRS)
def test_a_widening_load_keeps_to_its_lanes(wide, narrow):
    """Each ends at the first or the last element, beside a page that faults."""
    x, cases = np.arange(1, 65).astype(BY_NAME[narrow].numpy), []
    actual, expected = np.zeros((2, 2 * len(SOME_TAILS), 64), BY_NAME[wide].numpy)
    for row, ((lanes, tail), step) in enumerate(itertools.product(SOME_TAILS, (1, -1))):
        start = 64 - tail if step == 1 else tail - 1
        load = {"at": start + step * loop.LANE, "when": first_lanes(tail)}
        cases.append((lanes, load, {"at": 64 * row + loop.LANE}))
        expected[row, :tail] = x[start::step]
    for at_end in (False, True):
        run(moves(narrow, wide, cases), guarded(x, at_end), actual)
        assert_same(actual, expected)
