"""The prover of systems of inequalities, against a search of all small sizes."""

import itertools
import random

from fusec.dialects.index import evaluate, maximum, minimum, variable
from fusec.dialects.inequalities import is_infeasible

SIZES = i, j, n = tuple(map(variable, ("_i", "_j", "N")))


def drawn(generator, depth=2):
    linear = sum(generator.choice([0, 0, 1, -1, 2]) * x for x in SIZES) + generator.randint(-3, 3)
    if not depth or generator.random() < 0.5:
        return linear
    a, b = drawn(generator, depth - 1), drawn(generator, 0)
    return b + generator.choice([minimum(a, linear), -maximum(a, linear), a // 2, -(a % n), a * n])


def test_no_system_with_a_solution_is_called_infeasible():
    generator, refuted = random.Random(0), 0
    points = [*itertools.product(range(6), range(6), range(1, 6))]
    for _ in range(600):
        system = frozenset(drawn(generator) for _ in range(4))
        if is_infeasible(system):
            refuted += 1
            for point in points:
                sizes = dict(zip(map(str, SIZES), point, strict=True))
                assert any(evaluate(each, sizes) < 0 for each in system), (system, sizes)
    assert refuted > 100


def test_it_knows_triangles_parity_flat_indices_and_wrapping():
    assert is_infeasible(frozenset([n - 1 - i, i - 1 - j, j + 1 - n]))
    assert is_infeasible(frozenset([2 * i - 2 * j - 1, 2 * j + 1 - 2 * i]))
    assert is_infeasible(frozenset([n - 1 - i, n - 1 - j, i * n + j - n * n]))
    assert is_infeasible(frozenset([n * minimum(i - 1, 0) - i]))
