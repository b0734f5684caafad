"""Prints the worst error of each math function, in units in the last place.

    python tools/sweep_math.py [--stride N] [--samples N] [function ...]

Functions of one float32 are run on every bit pattern and compared with float64. The others are
sampled, and float64 is compared with long double, or with mpmath where NumPy has no such function.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numba
import numpy as np
from mpmath import mp  # type: ignore[import-untyped]
from scipy import special  # type: ignore[import-untyped]

import fusec
from fusec.dialects.dtypes import F32, F64, Array, DType

CHUNK = 1 << 16
REFERENCES: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sinh", "cosh", "tanh")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "ndtr", "log_ndtr")},
    "lgamma": special.gammaln,
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "pow", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(np, name) for name in ("asinh", "acosh", "atanh")},
}


def _lgamma(x: Any) -> Any:
    return mp.inf if mp.isinf(x) or (x <= 0 and mp.isint(x)) else mp.loggamma(x).real


def _log_ndtr(x: Any) -> Any:
    if x < -(2**40):
        return -x * x / 2
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-min(x, 99)))


IN_MPMATH: dict[str, Any] = {
    "erf": mp.erf,
    "erfc": lambda x: mp.erfc(np.clip(x, -99, 99)),
    "ndtr": lambda x: mp.ncdf(np.clip(x, -99, 99)),
    "log_ndtr": _log_ndtr,
    "lgamma": _lgamma,
}
"""The functions that have no long double form. mpmath overflows on huge arguments."""


@cache
def compiled(name: str, dtype: DType) -> Callable[..., Any]:
    tensor = f"tensor<?x{dtype}, #graph.dims<N>>"
    names = ["%x", "%y"][: REFERENCES[name].nin]
    return fusec.compile(
        f"func.func @main({', '.join(f'{each}: {tensor}' for each in names)}) -> {tensor} {{"
        f" %r = graph.{name} {', '.join(names)}  func.return %r : {tensor} }}"
    )


def reference(name: str, *operands: Array) -> Array:
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    if name in IN_MPMATH and wide is np.longdouble:
        with mp.workprec(100):
            exact = [x if x != x else IN_MPMATH[name](mp.mpf(x)) for x in operands[0].tolist()]
            rounded = np.array([np.longdouble(mp.nstr(y, 24)) for y in exact])
        return np.copysign(rounded, operands[0]) if name == "erf" else rounded
    result = np.asarray(REFERENCES[name](*(operand.astype(wide) for operand in operands)))
    return np.where(np.isinf(operands[0]), np.inf, result) if name == "lgamma" else result


def errors_of(name: str, dtype: DType, operands: list[Array]) -> Array:
    """Returns a function's errors in ulp.

    lgamma of a negative x is a difference, whose error is in ulp of lgamma(1 - x), or of 1, if
    those are greater than the result.
    """
    found, exact = compiled(name, dtype)(*operands), reference(name, *operands)
    errors = (_ulp_errors_32 if dtype is F32 else ulp_errors)(found, exact)
    if name == "lgamma":
        (x,) = operands
        terms = np.maximum(special.gammaln(1 - x.astype(np.float64)), 1).astype(x.dtype)
        errors = np.where(x < 0, np.fmin(errors, abs(found - exact) / np.spacing(terms)), errors)
    return np.asarray(errors)


def ulp_errors(found: Array, exact: Array) -> Array:
    """Returns each element's error in ulp.

    A wrong sign or a wrong NaN is infinitely wrong. Infinity is the float after the largest.
    """
    info = np.finfo(found.dtype)
    top = np.ldexp(exact.dtype.type(1), info.maxexp)
    found, exact = np.clip(found.astype(exact.dtype), -top, top), np.clip(exact, -top, top)
    exponent = np.frexp(np.clip(abs(exact), info.smallest_normal, info.max))[1]
    errors = np.ldexp(abs(found - exact), info.nmant + 1 - exponent).astype(np.float64)
    errors[np.isnan(errors) | (np.signbit(found) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(found) & np.isnan(exact), 0, errors)


@numba.njit  # type: ignore[untyped-decorator]
def _ulp_errors_32(found: Array, exact: Array) -> Array:
    """Computes `ulp_errors` in one pass, which the four billion cases need."""
    errors = np.empty(len(found))
    bits, found_bits, top = exact.view(np.int64), found.view(np.int32), 2.0**128
    per_ulp = errors.view(np.int64)
    for i in range(len(found)):
        per_ulp[i] = (2046 + 23 - min(max((bits[i] >> 52) & 2047, 1023 - 126), 1023 + 127)) << 52
    for i in range(len(found)):
        a, b = np.float64(found[i]), exact[i]
        error = abs(min(max(a, -top), top) - min(max(b, -top), top)) * errors[i]
        wrong = (a != a) | (b != b) | ((found_bits[i] < 0) != (bits[i] < 0))
        errors[i] = 0.0 if (a != a) & (b != b) else np.inf if wrong else error
    return errors


def _spread(rng: np.random.Generator, dtype: DType, count: int) -> Array:
    """Draws from all bit patterns, and more densely from the places where errors peak."""
    size = count // 6
    signs = rng.choice([-1.0, 1.0], size)
    groups = [
        np.frombuffer(rng.bytes(size * dtype.numpy.itemsize), dtype.numpy),
        rng.uniform(-2, 2, size),
        signs * 2 ** rng.uniform(-8, 8, size),
        signs + rng.normal(size=size) * 2 ** rng.uniform(-50, 0, size),
        rng.uniform(-1.1, 1.1, size) * np.log(np.finfo(dtype.numpy).max),
        np.rint(2 ** rng.uniform(0, 40, size)) * (np.pi / 2),
    ]
    return rng.permutation(np.concatenate([group.astype(dtype.numpy) for group in groups]))


def sample(name: str, dtype: DType, count: int, seed: int = 0) -> list[Array]:
    rng = np.random.default_rng(seed)
    operands = [_spread(rng, dtype, count) for _ in range(REFERENCES[name].nin)]
    if name == "pow":
        # Random pairs mostly overflow, so half of the exponents are aimed at finite results.
        x, y = operands
        # The logarithm's relative error peaks just inside sqrt(1/2) and sqrt(2).
        x[::4] = 2 ** (rng.choice([-0.5, 0.5], len(x)) + rng.normal(0, 0.02, len(x)))[::4]
        aimed = rng.uniform(-1.2, 1.05, len(x)) * np.finfo(x.dtype).maxexp / np.log2(abs(x))
        y[::2] = np.where(x < 0, np.rint(aimed), aimed)[::2]
    return operands


def _all_float32(stride: int) -> Iterator[list[Array]]:
    steps = np.arange(CHUNK, dtype=np.uint32) * np.uint32(stride)
    for start in range(0, 1 << 32, CHUNK * stride):
        yield [(steps + np.uint32(start)).view(np.float32)]


def worst(name: str, dtype: DType, batches: Iterable[list[Array]]) -> str:
    record, place = -1.0, ""
    for operands in batches:
        errors = errors_of(name, dtype, operands)
        if errors[at := errors.argmax()] > record:
            record, place = errors[at], ", ".join(str(operand[at]) for operand in operands)
    return f"{dtype} {record:5.3f} at {place:28}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=list(REFERENCES))
    parser.add_argument("--stride", type=int, default=1, help="take every Nth float32")
    parser.add_argument("--samples", type=int, default=1 << 22, help="per float64 function")
    options = parser.parse_args()
    np.seterr(all="ignore")
    for name in options.functions:
        batches = max(options.samples // CHUNK, 1)
        singles = _all_float32(options.stride)
        if REFERENCES[name].nin == 2:
            singles = (sample(name, F32, CHUNK, seed) for seed in range(8 * batches))
        size = CHUNK // 32 if name in IN_MPMATH else CHUNK
        doubles = (sample(name, F64, size, seed) for seed in range(batches))
        print(f"{name:8}", worst(name, F32, singles), worst(name, F64, doubles), flush=True)


if __name__ == "__main__":
    main()
