"""Regions as people write them, or as an earlier run of the passes left them."""

import numpy as np
import pytest
from support import as_tuple, assert_same
from xdsl.context import Context

import fusec
from fusec import recycling
from fusec.dialects.parsing import parse
from fusec.pipelines import Fuse
from fusec.runtime.cpu.threads import thread_count

SQUARE = "!t = tensor<?x?xf32, #graph.dims<N, N>>\nfunc.func @main(%x: !t, %y: !t) -> (!t, !t) {"
BODIES = {
    "an argument returned twice": "func.return %x, %x",
    "a value yielded twice": """
        %a, %b = fusion.region : !t, !t do { %n = graph.neg %x  fusion.yield %n, %n }
        func.return %a, %b""",
    "an argument yielded, then assigned": """
        %a = fusion.region : !t do { fusion.yield %x }
        graph.assign %x, %y
        func.return %a, %x""",
    "a destination from outside the region": """
        %row = graph.slice %x {start = [1, 0], size = [1, N]}
        fusion.region do { %n = graph.neg %row  graph.assign %row, %n  fusion.yield }
        func.return %x, %y""",
    "a transposed value assigned": """
        %t = graph.transpose %y {permutation = [1, 0]}
        graph.assign %x, %t
        func.return %x, %t""",
    "a composite that gives back its operand": "%a = graph.add_n %x  func.return %a, %y",
}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_matches_the_reference(normal, name, is_fused):
    module = parse(f"{SQUARE} {BODIES[name]} : !t, !t }}")
    ours = normal(2, 70, 70)
    theirs = ours.copy()
    expected = fusec.compile(module).reference(*theirs)
    if is_fused:
        Fuse().apply(Context(), module)
    results = as_tuple(fusec.compile(str(module))(*ours))
    assert_same((*results, ours), (*expected, theirs))
    assert not np.shares_memory(*results) and not np.shares_memory(results[0], ours)


def test_a_size_of_zero_that_empties_no_tensor():
    compiled = fusec.compile("""func.func @f(%x: tensor<?xf32, #graph.dims<N + 1>>)
        -> tensor<1xf32> {
        %y = graph.slice %x {start = [min(N, 1)], size = [1]}
        func.return %y : tensor<1xf32> }""")
    assert (compiled(np.float32([5])), compiled(np.float32([5, 6]))) == (5, 6)


def test_a_tile_of_tiny_symbolic_images_takes_little_scratch(normal, monkeypatch):
    compiled = fusec.compile("""
    !t = tensor<6x33x3x?x?xf32, #graph.dims<H, W>>
    func.func @main(%x: !t, %y: !t) -> !t {
      %z = graph.add %x, %y
      func.return %z : !t
    }""")
    sizes, lease = [0], recycling.lease
    monkeypatch.setattr(recycling, "lease", lambda size: sizes.append(size) or lease(size))
    x, y = normal(6, 33, 3, 2, 2), normal(6, 33, 3, 2, 2).swapaxes(3, 4)
    assert_same(compiled(x, y), x + y)
    assert max(sizes) < thread_count() << 24
