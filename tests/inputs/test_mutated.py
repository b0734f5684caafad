"""A sample of what `tests/mutated_inputs.py` runs at length."""

import mutated_inputs
import pytest


@pytest.mark.parametrize(
    ("kind", "count"), [("graph", 40), ("stage", 8), ("saved", 30), ("model", 40)]
)
def test_a_changed_file_gives_a_result_or_a_located_error(kind, count):
    for seed in range(count):
        mutated_inputs.check(seed, kind=kind)
