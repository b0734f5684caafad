"""The index algebra against plain integer arithmetic."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.context import Context
from xdsl.parser import Parser

from fusec.dialects.index import coefficient, evaluate, floordiv_once, maximum, minimum, variable
from fusec.dialects.literals import parse_index
from fusec.dialects.ranges import is_nonnegative, simplify, without_short_runs

i, j, N, M = map(variable, "ijNM")
EXTENTS = {"i": 2 * N, "j": 3}
POINTS = [
    {"N": n, "M": m, "i": at, "j": other}
    for n, m, other in itertools.product((1, 2, 5), (1, 4), range(3))
    for at in range(2 * n)
]
OPERATORS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    minimum: min,
    maximum: max,
}
DIVISORS = st.sampled_from([1, 2, 3, 6, N, 2 * N, N + 1, N * M])


def leaf(value):
    return value, lambda point: evaluate(value, point)


def combined(function, plain, left, right):
    return function(left[0], right[0]), lambda point: plain(left[1](point), right[1](point))


def extend(children):
    ordinary = st.tuples(st.sampled_from(list(OPERATORS.items())), children, children)
    division = st.tuples(st.sampled_from([operator.floordiv, operator.mod]), children, DIVISORS)
    return ordinary.map(lambda t: combined(*t[0], t[1], t[2])) | division.map(
        lambda t: combined(t[0], t[0], t[1], leaf(t[2]))
    )


EXPRESSIONS = st.recursive(
    (st.integers(-7, 7) | st.sampled_from([i, j, N, M])).map(leaf), extend, max_leaves=6
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(EXPRESSIONS)
def test_building_simplifying_and_printing_keep_the_value(drawn):
    expression, plain = drawn
    simplified = simplify(expression, EXTENTS)
    values = [plain(point) for point in POINTS]
    assert [evaluate(expression, point) for point in POINTS] == values
    assert [evaluate(simplified, point) for point in POINTS] == values
    assert min(values) >= 0 or not is_nonnegative(expression, EXTENTS)
    assert parse_index(Parser(Context(), str(expression))) == expression


def test_digits_add_up_again():
    assert (
        i // (N * M) * N * M + i // M % N * M + i % M == i + (i // M // N - i // (N * M)) * -N * M
    )
    assert i // N * N + i % N == i


def test_a_chain_of_strides_makes_one_division():
    size, plain = N, list(range(300))
    for span, stride in [(10, 5), (3, 2), (1, 1), (2, 3)]:
        size = floordiv_once(size - span, stride) + 1
        plain = [(each - span) // stride + 1 for each in plain]
    assert [evaluate(size, {"N": n}) for n in range(300)] == plain
    assert str(size).count("floordiv") == 1


def test_a_proof_that_would_take_too_long_is_given_up():
    covered = N // 5
    for extent in (M // 3, N // 2, M + N, N // 7, M // 9):
        covered = covered * simplify(minimum((covered + 4095) // covered, extent), {})
    assert not is_nonnegative(4096 - covered, {})


def test_ranges_cancel_a_reshape():
    assert simplify((3 * i + j) // 3, EXTENTS) == i
    assert simplify((3 * i + j) % 3, EXTENTS) == j
    assert simplify((2 * N * j + i) // (2 * N), EXTENTS) == j
    assert simplify((3 * i + j) // 6, EXTENTS) == i // 2


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.integers(-12, 12), min_size=4, max_size=4), DIVISORS, st.sampled_from([1, 4]))
def test_short_runs_are_dropped_only_where_no_quotient_changes(scales, divisor, unit):
    a, b, c, offset = scales
    expression = (a * i + b * j + c * unit * M + offset) // (divisor * unit)
    shortened = without_short_runs(expression, {"i": 2, "j": 3})
    for values in itertools.product(range(2), range(3), range(-2, 3), (1, 2, 3)):
        point = dict(zip("ijMN", values, strict=True))
        if evaluate(divisor, point) > 0:
            assert evaluate(shortened, point) == evaluate(expression, point)


def test_a_run_within_one_panel_leaves_its_division():
    assert without_short_runs((96 * M + i + 32) // 48, {"i": 16}) == 2 * M
    assert without_short_runs((64 * M + i // 4 + 32) // 64, {"i": 128}) == M
    assert "i" not in without_short_runs((32 * M + i // 4) // 64, {"i": 128}).names
    assert without_short_runs((16 * M + i) // 48, {"i": 16}) == 16 * M // 48
    assert "i" in without_short_runs((96 * M + i + 33) // 48, {"i": 16}).names


def test_coefficient_is_only_for_linear_variables():
    assert coefficient(N * i + j, "i") == N
    assert coefficient(i // 2, "i") is None
    assert coefficient(i * i, "i") is None
