"""`np.einsum`, as products and sums."""

from collections import Counter
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.frontends.tracing.operands import aligned, as_tensor, common_type, deliver
from fusec.frontends.tracing.registry import implements


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    """The axes of an ellipsis are labelled -1, -2 and so on, from the right."""
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in range(-ellipsis_rank, 0) if dots), *after]


def _spread(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    """The operand with an axis for every label in `order`."""
    x = x.transpose([labels.index(label) for label in order if label in labels])
    sizes = iter(x.shape)
    return x.reshape([next(sizes) if label in labels else 1 for label in order])


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    written, arrow, output = subscripts.replace(" ", "").partition("->")
    dtype = common_type(*operands, weak=False)
    terms: list[tuple[Tensor, list[str]]] = []
    for term, operand in zip(written.split(","), operands, strict=True):
        x = as_tensor(operand, dtype).widen()
        labels = _labels(term, x.rank - len(term.replace("...", "")))
        if len(set(labels)) != len(labels) or len(labels) != x.rank:
            raise FusecError(f"the subscripts '{term}' must name each of {x.rank} axes once")
        terms.append((x, labels))
    if not arrow:
        counts = Counter(filter(str.isalpha, written))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    ellipsis_rank = max(sum(not label.isalpha() for label in labels) for _, labels in terms)
    kept = _labels(output, ellipsis_rank)

    total, have = terms[0]
    for number in range(len(terms)):
        if number:
            x, labels = terms[number]
            order = list(dict.fromkeys(have + labels))
            left, right = aligned(_spread(total, have, order), _spread(x, labels, order))
            total, have = left * right, order
        # Summing a label as soon as no later term has it keeps the products small.
        needed = {*kept, *(label for _, labels in terms[number + 1 :] for label in labels)}
        if summed := [axis for axis, label in enumerate(have) if label not in needed]:
            total, have = total.sum(summed), [label for label in have if label in needed]
    return deliver(total.transpose([have.index(label) for label in kept]).cast(dtype), None)
