"""A contraction's inner loop loads whole vectors and keeps them in registers, at any width."""

import re

import numpy as np
import pytest
from cpu_kernels import kernels_of
from support import assert_close

import fusec
from fusec.dialects import loop
from fusec.dialects.index import calls, coefficient
from fusec.dialects.scalar import describe
from fusec.pipelines import ScheduleForCpu
from fusec.targets.cpu.codegen import assembly
from fusec.targets.cpu.emitter.kernel import llvm_ir_of
from fusec.targets.cpu.schedule.contraction import contractions_in


def gated(rows, terms, columns, dtype="f32"):
    x, w, y = (
        f"tensor<{a}x{b}x{dtype}>" for a, b in ((rows, terms), (terms, columns), (rows, columns))
    )
    text = f"""func.func @main(%x: {x}, %v: {w}, %w: {w}) -> {y} {{
      %a = graph.matmul %x, %v
      %b = graph.matmul %x, %w
      %y = graph.mul %a, %b
      func.return %y : {y}
    }}"""
    random, shapes = np.random.default_rng(0), [(rows, terms), *[(terms, columns)] * 2]
    return text, *(random.standard_normal(x).astype(f"float{dtype[1:]}") for x in shapes)


SIZES = [(291, 320, 864), (70, 50, 41), (99, 37, 130), (9, 300, 93), (80, 64, 72, "f64")]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_no_load_of_a_panel_gathers(sizes, vector_bits):
    ops = kernels_of(*gated(*sizes))[-1].walk()
    loads = [op for op in ops if isinstance(op, loop.Load) and describe(op.result.type)[1] > 1]
    assert loads
    for op in loads:
        assert describe(op.result.type)[1].bit_count() == 1
        assert coefficient(op.at, loop.LANE.text) == 1


def test_a_tile_of_one_panel_divides_nothing(schedule_for):
    schedule_for(512)
    kernels = kernels_of(*gated(*SIZES[0]), lowering=ScheduleForCpu)
    panels = [(x.lanes, x.panel_load.at) for kernel in kernels for x in contractions_in(kernel)]
    assert [(lanes, calls(at)) for lanes, at in panels] == [(48, ())] * 2


@pytest.mark.parametrize("processor", ["haswell", "cascadelake"])
@pytest.mark.parametrize("sizes", SIZES[::2], ids=str)
def test_the_inner_loop_is_mostly_products(sizes, processor, compile_for):
    compile_for(processor)
    kernel = kernels_of(*gated(*sizes))[-1]
    blocks = re.split(r"\n\.LBB\w+:", assembly(llvm_ir_of(kernel, "kernel")))
    inner = [block for block in blocks if "vfmadd" in block]
    assert inner
    for block in inner:
        body = re.split(r"\n\tj\w+\t", block[block.index("vfmadd") :])[0]
        assert not re.search("gather|vinsertps|vpinsr|\ti?div", body)


@pytest.mark.parametrize(
    "sizes",
    [(70, 50, 33), (70, 20, 96), (70, 20, 130), (9, 300, 93), (9, 6000, 41), (70, 9, 19, "f64")],
    ids=str,
)
def test_a_panel_of_three_vectors(sizes, schedule_for):
    schedule_for(512)
    text, x, v, w = gated(*sizes)
    wide = x.astype(np.float64)
    assert_close(fusec.compile(text)(x, v, w), (wide @ v) * (wide @ w), 1e-5)
