"""Hot loops have no needless gather, division, scalar arithmetic or spill, on any processor."""

from dataclasses import replace

import pytest
from cliffs import PROCESSORS, Layer, cliffs_of, lowered
from hot_loops import cliffs, loops_of, scope_counts

from fusec.dialects.function import functions
from fusec.dialects.parsing import parse
from fusec.lowering.calls import calls_by_kernel
from fusec.targets.cpu.processors import CPUS
from fusec.targets.cpu.schedule import vectorize

each_processor = pytest.mark.parametrize("processor", PROCESSORS)


RARE = 383, 2171, 2246, 2259, 2264
"""Seeds of rarer layers: norms of one image, filters with few taps, and a tiny gradient."""


@pytest.mark.parametrize("seed", [*range(140), *RARE])
def test_a_random_layer_has_no_cliff(seed):
    layer = Layer(seed)
    found = cliffs_of(layer, PROCESSORS[seed % len(PROCESSORS)])
    assert not found, "\n".join(map(str, [layer, *found[0]]))


def binary(op, x, y, result):
    types = [f"tensor<{each}>" for each in (x, y, result)]
    text = "func.func @main(%x: {0}, %y: {1}) -> {2} {{ %r = OP %x, %y  func.return %r : {2} }}"
    return next(iter(functions(parse(text.format(*types).replace("OP", op)))))


def kinds_in(function, processor, **changes):
    """Returns the kinds of cliff, in code scheduled for a description that has been changed."""
    module = lowered(function, replace(CPUS[processor], **changes))
    return {kind for kind, *_ in cliffs(loops_of(module, CPUS[processor], {}))}


@each_processor
def test_a_gather_is_found(processor):
    assert "gather" in kinds_in(
        binary("graph.gather", "999xf32", "5000xi32", "5000xf32"), processor
    )


@each_processor
def test_a_division_is_found(processor):
    assert "division" in kinds_in(binary("graph.floor_div", *["5000xi64"] * 3), processor)


@each_processor
def test_scalar_arithmetic_is_found(processor, monkeypatch):
    function = binary("graph.add", *["5000xf32"] * 3)
    assert not kinds_in(function, processor)
    monkeypatch.setattr(vectorize, "_lane_count", lambda *_: 1)
    assert "scalar fallback" in kinds_in(function, processor)


@each_processor
def test_a_spill_is_found(processor):
    function = binary("graph.matmul", "288x200xf32", "200x192xf32", "288x192xf32")
    assert not kinds_in(function, processor)
    changes = {"registers": 4 * CPUS[processor].registers, "arithmetic_latency": 8}
    assert "spill" in kinds_in(function, processor, **changes)


def test_the_count_of_a_loop_is_its_iterations():
    module = lowered(binary("graph.add", *["4096xf32"] * 3), CPUS["avx2"])
    ((kernel, calls),) = calls_by_kernel(module).items()
    assert max(scope_counts(kernel, calls, {}).values()) == pytest.approx(4096 / 32)


def test_work_for_one_thread_is_found():
    function = binary("graph.add", *["3000000xf32"] * 3)
    assert not kinds_in(function, "avx2")
    assert kinds_in(function, "avx2", launch_nanoseconds=10**7) == {"one thread"}
