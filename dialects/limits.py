"""How large and how deep a program may be. docs/limits.md gives the reasons."""

from fusec.dialects.errors import FusecError

MAX_RANK = 64
MAX_ELEMENTS = 1 << 47
"""Of one tensor, even a view. Its offsets in bytes then stay far from overflowing."""
MAX_TENSOR_BYTES = 1 << 47
"""Of one tensor in memory."""
MAX_INTEGER = (1 << 63) - 1
"""Of an axis, a step, a position or a size."""
WIDEST_INTEGER = 1024
"""In bits, of any integer in IR text. It may stand for a float."""
MAX_NESTING = 100
MAX_LISTED = 1 << 20
"""The elements of a constant that is written in IR text."""
MAX_OPS = 1 << 18
"""What a front end may build for one function, with its loops unrolled and its calls inlined."""
MAX_TERMS = 1 << 14
MAX_FACTORS = 512
"""In one term of a size's polynomial, whose coefficient counts as a factor for each bit."""
MAX_DEPTH = 2 * MAX_NESTING
"""Of the calls in any formula. A tensor's sizes have MAX_NESTING, and schedules add to that."""
MAX_FORMULA = 1 << 20
"""The characters in a `floordiv`, `min` or `max`."""


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FusecError(f"{what} is past the limit of {limit:,}")
