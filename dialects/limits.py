"""How large and how deep a program may be. docs/limits.md gives the reasons."""

from fusec.dialects.errors import FusecError

MAX_RANK = 64
MAX_ELEMENTS = 1 << 47
"""The most elements in one tensor, even a view. Byte offsets then stay far from overflowing."""
MAX_TENSOR_BYTES = 1 << 47
"""The most bytes that one tensor may take in memory."""
MAX_INTEGER = (1 << 63) - 1
"""The largest axis, step, position or size."""
WIDEST_INTEGER = 1024
"""The most bits in an integer in IR text, where one may stand for a float."""
MAX_NESTING = 100
MAX_LISTED = 1 << 20
"""The most elements in a constant that is written in IR text."""
MAX_OPS = 1 << 18
"""The most ops that a front end may build for one function, after unrolling and inlining."""
MAX_TERMS = 1 << 14
MAX_FACTORS = 512
"""The most factors in a term of a size's polynomial. Each bit of the coefficient counts as one."""
MAX_DEPTH = 2 * MAX_NESTING
"""The deepest nesting of calls in any formula. Schedules add to a shape's MAX_NESTING."""
MAX_FORMULA = 1 << 20
"""The most characters in one `floordiv`, `min` or `max`."""


def require_within(count: int, limit: int, what: str, error: type[FusecError] = FusecError) -> None:
    if count > limit:
        raise error(f"{what} is past the limit of {limit:,}")
