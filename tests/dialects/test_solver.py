"""The solver for sizes: what it proves, what it assumes, and how it makes sizes equal."""

import pytest

from fusec.dialects.errors import FusecError
from fusec.dialects.index import variable
from fusec.dialects.solver import Solved, Solver, is_certain

A, B, C = map(variable, ("N0", "N1", "N2"))


def solver_of(*examples):
    solver = Solver()
    for example in examples:
        solver.new_symbol(example)
    return solver


def definitions(method, *arguments):
    with pytest.raises(Solved) as caught:
        method(*arguments)
    return caught.value.definitions


def test_only_what_cannot_be_proved_is_assumed():
    solver = solver_of(3, 8)
    assert solver.holds(A - 1) and not solver.assumptions
    assert not solver.holds(A - B) and not solver.equal(A, 5)
    suited = [solver.suits({"N0": a, "N1": b}) for a, b in [(1, 2), (2, 2), (5, 9)]]
    assert suited == [True, False, False]


def test_a_certain_constraint_holds_for_empty_tensors_too():
    bound = variable("_n")
    assert is_certain(A + bound) and not is_certain(A - 1) and not is_certain(bound - 1)


def test_a_total_is_defined_by_its_parts_whichever_came_first():
    assert definitions(solver_of(7, 3, 4).unify, A, B + C) == {"N0": B + C}
    assert definitions(solver_of(3, 4, 7).unify, A + B, C) == {"N2": A + B}
    assert definitions(solver_of(2, 5, 5).unify, A * B, A * C) == {"N2": B}


def test_sizes_that_differ_in_the_example_are_left_to_the_op():
    solver = solver_of(3, 4)
    solver.unify(A, B)
    assert not solver.assumptions


def test_a_size_becomes_a_multiple_where_that_is_enough():
    assert definitions(solver_of(6).unify, A // 2 * 2, A) == {"N0": 2 * B}
    assert definitions(solver_of(6).divide, 2 * A, 6) == {"N0": 3 * B}
    with pytest.raises(FusecError, match="7 elements do not divide by 2"):
        solver_of(7).divide(A, 2)


def test_a_symbol_that_a_division_cancels_stays_free():
    assert list(definitions(solver_of(3, 128).divide, 49 * A * B, 32 * A)) == ["N1"]
    with pytest.raises(FusecError, match="390 elements do not divide by 96"):
        solver_of(3, 130).divide(A * B, 32 * A)


def test_only_a_size_that_is_stretched_becomes_1():
    assert definitions(solver_of(1, 4).align, (A,), (2, B)) == {"N0": 1}
    assert definitions(solver_of(1, 1).align, (A,), (B,)) == {"N1": A}


def test_assumptions_follow_a_definition():
    solver = solver_of(9, 9)
    solver.holds(B - 4), solver.holds(A - B)
    definitions(solver.unify, A, B)
    assert solver.assumptions == {A - 4}
