"""Offsets that are chosen at example sizes, and used at any."""

from functools import partial
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from fusec.dialects.index import evaluate, round_up, variable
from fusec.lowering import stacking
from fusec.lowering.stacking import Lifetime

B, T = variable("B"), variable("T")
SIZES = [64, 4096, 64 * T, 1024 * B * T, round_up(4 * B * T * T, 64), round_up(B, 64)]


def laid_out(lifetimes, sizes):
    """Returns the offsets and the arena's size, from the formulas that the pass would write."""
    sizes, defined = dict(sizes), {}

    def define(value):
        name = defined.setdefault(value, f"_at{len(defined)}")
        sizes[name] = evaluate(value, sizes)
        return variable(name)

    highest = partial(stacking.symbolic_maximum, define=define)
    order = stacking.choose_stacking(lifetimes, {})
    offsets, total = stacking.offsets_in(order, [x.size for x in lifetimes], highest)
    return [evaluate(offsets[n], sizes) for n in range(len(lifetimes))], evaluate(total, sizes)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 4), st.sampled_from(SIZES)),
        min_size=1,
        max_size=14,
    ),
    st.fixed_dictionaries({"B": st.integers(1, 300), "T": st.integers(1, 9000)}),
)
def test_buffers_that_live_together_never_overlap(drawn, sizes):
    lifetimes = [Lifetime(first, first + length, size) for first, length, size in drawn]
    offsets, end = laid_out(lifetimes, sizes)
    for time in range(14):
        spans = sorted(
            (at, at + evaluate(x.size, sizes))
            for at, x in zip(offsets, lifetimes, strict=True)
            if x.first <= time <= x.last
        )
        edges = [0, *(edge for span in spans for edge in span), end]
        assert edges == sorted(edges)


def test_layers_with_quadratic_scores_take_no_more_than_first_fit():
    row, scores = 1024 * B * T, round_up(16 * B * T * T, 64)
    layer = [(0, 5, row), (1, 2, row), (1, 2, row), (1, 4, row), (2, 3, scores), (3, 4, scores)]
    layer += [(4, 5, row), (5, 8, row), (6, 7, 4 * row), (7, 8, row)]
    lifetimes = [Lifetime(8 * n + a, 8 * n + b, size) for n in range(12) for a, b, size in layer]
    conflicts = stacking.conflicts_of(lifetimes)
    for batch, length in product((1, 32), (1, 30, 100, 700, 8000)):
        sizes = [evaluate(x.size, {"B": batch, "T": length}) for x in lifetimes]
        offsets = stacking.first_fit(conflicts, sizes, range(len(sizes)))
        first_fit = max(map(sum, zip(offsets, sizes, strict=True)))
        assert laid_out(lifetimes, {"B": batch, "T": length})[1] <= first_fit


def test_formulas_stay_short_however_many_sizes_differ():
    names = [f"N{n}" for n in range(1000)]
    lifetimes = [Lifetime(n, n + 20, 64 * variable(name)) for n, name in enumerate(names)]
    assert laid_out(lifetimes, dict.fromkeys(names, 3))[1] == 21 * 192
