"""Derives every constant of the math functions, and writes fusec/lowering/math/coefficients.py.

    python tools/fit_polynomials.py

Polynomials are weighted minimax fits. Their coefficients are rounded one at a time, lowest first,
and the rest are fitted again to absorb each rounding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from mpmath import mp  # type: ignore[import-untyped]

Real = Any
Function = Callable[[Real], Real]

mp.prec = 200
PRECISIONS = {"F32": 24, "F64": 53}
GRID_POINTS = 300
ERFCX_PIVOTS = {24: 2, 53: 4}
TARGET = Path(__file__).parent.parent / "fusec/lowering/math/coefficients.py"


@dataclass(frozen=True)
class Fit:
    """A polynomial for `function`, whose error times `weight` is the result's relative error."""

    formula: str
    terms: int
    low: Real
    high: Real
    function: Function
    weight: Function
    is_refitted: bool = True
    """If false, the coefficients are just rounded. Refitting a long series around 0 may diverge."""


def rounded(value: Real, precision: int, rounding: str = "n") -> float:
    return float(mp.fadd(value, 0, prec=precision, rounding=rounding))


def parts(value: Real, precision: int, count: int, rounding: str = "n") -> list[float]:
    """Returns `count` floats that add up to the value."""
    found: list[float] = []
    for _ in range(count):
        found.append(rounded(value - mp.fsum(found), precision, rounding))
    return found


def _alternating_peaks(errors: list[Real], level: Real, count: int) -> list[int]:
    large = (i for i, error in enumerate(errors) if abs(error) >= 0.999 * abs(level))
    runs = groupby(large, key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(xs: Any, ys: Any, weights: Any, terms: int) -> list[Real]:
    """Returns coefficients, lowest first, from the Remez exchange algorithm on a grid."""
    peaks = [(2 * i + 1) * len(xs) // (2 * terms + 2) for i in range(terms + 1)]
    for _ in range(40):
        rows = [
            [*(xs[i] ** k for k in range(terms)), (-1) ** row / weights[i]]
            for row, i in enumerate(peaks)
        ]
        *found, level = mp.lu_solve(mp.matrix(rows), mp.matrix([ys[i] for i in peaks]))
        errors = list((np.polyval(found[::-1], xs) - ys) * weights)
        peaks = _alternating_peaks(errors, level, terms + 1)
        if max(map(abs, errors)) <= 1.01 * abs(level) or len(peaks) <= terms:
            break
    return list(found)


def solve(fit: Fit, precision: int) -> tuple[list[float], float]:
    """Returns the rounded coefficients, and their error in units of 2^-precision."""
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    xs = np.array([fit.low + (fit.high - fit.low) * (1 - mp.cos(a)) / 2 for a in angles])
    ys = np.array([fit.function(x) for x in xs])
    weights = np.array([abs(fit.weight(x)) for x in xs])
    found, rest = [], list[Real]()
    for terms in range(fit.terms, 0, -1):
        first, *rest = remez(xs, ys, weights, terms) if fit.is_refitted or not rest else rest
        found.append(rounded(first, precision))
        ys, weights = (ys - found[-1]) / xs, weights * abs(xs)
    return found, float(max(abs(ys * weights)) * 2**precision)


def _odd(formula: str, terms: int, high: Real, function: Function) -> Fit:
    """Returns the fit of function(x) = x + x^3 P(x^2), up to x = high."""
    return Fit(
        f"{formula}(x) = x + x^3 P(x^2)",
        terms,
        0,
        mp.mpf(high) ** 2,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def _lowered_sin(x: Real) -> Real:
    """Returns the sine, less a fifth of an ulp at its peak, so that rounding never passes 1."""
    return mp.sin(x) - 0.21 * 2**-24 * (2 * x / mp.pi) ** 9


def _erf(terms: int, high: float, power: int, precision: int) -> Fit:
    def root(tail: Real) -> Real:
        return power * (1 - mp.root(tail, power))

    def weight(x: Real) -> Real:
        # The last stretch is held tighter, so that erf reaches exactly 1.
        slack = mp.erf(x) * mp.ldexp(1, -precision - (3 if x > 0.99 * high else 0))
        return x * mp.ldexp(1, -precision) / (root(mp.erfc(x)) - root(mp.erfc(x) + slack))

    formula = f"erfc(x) = (1 - (x + x P(x))/{power})^{power}"
    return Fit(formula, terms, 0, high, lambda x: root(mp.erfc(x)) / x - 1, weight)


def _erfcx(terms: int, pivot: int) -> Fit:
    def scaled(q: Real) -> Real:
        x = pivot * (1 + q) / (1 - q)
        return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)

    return Fit(
        "(1 + 2x) exp(x^2) erfc(x) = 1 + u P(2u - 1), u = x/(x + pivot)",
        terms,
        -1,
        1,
        lambda q: (scaled(q) - 1) * 2 / (1 + q),
        lambda q: (1 + q) / 2 / scaled(q),
    )


def _lgamma(terms: int) -> Fit:
    def quotient(logarithm: Real) -> Real:
        x = 2 * mp.exp(logarithm)
        return mp.loggamma(x) / (x - 1) / (x - 2)

    formula = "lgamma(x) = (x - 1) (x - 2) P(log(x/2))"
    return Fit(formula, terms, -mp.log(4), mp.log(4), quotient, lambda z: 1 / quotient(z), False)


def _stirling(terms: int) -> Fit:
    def series(z: Real) -> Real:
        x = 1 / mp.sqrt(z)
        return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)

    formula = "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi)/2 + P(1/x^2)/x"
    return Fit(formula, terms, 0, 1 / 64, series, lambda z: mp.sqrt(z) / mp.loggamma(z**-0.5))


def fits(precision: int) -> Iterator[tuple[str, Fit]]:
    def pick(single: Any, double: Any) -> Any:
        return single if precision == 24 else double

    half = mp.ln2 / 2 * 1.0001
    # Floats below 1 are twice as dense as those above, so errors there count double.
    yield (
        "EXP",
        Fit(
            "exp(x) = 1 + x P(x)",
            pick(5, 11),
            -half,
            half,
            lambda x: mp.expm1(x) / x,
            lambda x: x if x < 0 else x / 2,
        ),
    )
    yield (
        "EXP2",
        Fit(
            "2^x = 1 + x P(x)",
            pick(6, 11),
            -0.5001,
            0.5001,
            lambda x: mp.expm1(x * mp.ln2) / x,
            lambda x: x if x < 0 else x / 2,
        ),
    )
    yield (
        "EXPM1",
        Fit(
            "expm1(x) = x + x^2 P(x)",
            pick(5, 10),
            -half,
            half,
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / mp.expm1(x),
        ),
    )
    yield "TANH", _odd("tanh", pick(2, 6), half / 2, mp.tanh)
    yield "ERF", _erf(pick(10, 26), pick(4, 6), 4, precision)
    yield "ERFCX", _erfcx(pick(11, 23), ERFCX_PIVOTS[precision])
    yield "LGAMMA", _lgamma(pick(11, 24))
    yield "STIRLING", _stirling(pick(2, 5))
    yield "SIN_PI", _odd("sin(pi .)/pi", pick(4, 8), 0.5, lambda x: mp.sinpi(x) / mp.pi)

    low, high = mp.sqrt(0.5) - 1, mp.sqrt(2) - 1
    ratio = (high / (2 + high)) ** 2
    if precision == 24:
        yield (
            "LOG",
            Fit(
                "log1p(x) = x + x^2 P(x)",
                8,
                low,
                high,
                lambda x: (mp.log1p(x) - x) / x**2,
                lambda x: x**2 / mp.log1p(x),
            ),
        )
    else:
        yield (
            "LOG",
            Fit(
                "2 atanh(x) = 2x + x^3 P(x^2)",
                7,
                0,
                ratio,
                lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
                lambda z: z / 2,
            ),
        )
    yield (
        "POW",
        Fit(
            "2 atanh(x) / log(2) = 2x / log(2) + x^3 P(x^2)",
            4,
            0,
            ratio,
            lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z / mp.ln2,
            lambda z: z * mp.ln2 / 2,
        )
        if precision == 24
        else Fit(
            "2 atanh(x) / log(2) = 2(x + x^3/3) / log(2) + x^5 P(x^2)",
            7,
            0,
            ratio,
            lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2 / mp.ln2,
            lambda z: z**2 * mp.ln2 / 2,
        ),
    )
    yield (
        "CBRT",
        Fit("cbrt(x) = P(x)", 6, mp.sqrt(0.125), mp.sqrt(8), mp.cbrt, lambda x: 1 / mp.cbrt(x)),
    )

    # Rounding in the reduction can leave an angle slightly outside its range.
    eighth = mp.pi / 4 + pick(0.006, 1e-6)
    if precision == 24:
        yield "WIDE_SIN", _odd("sin", 4, mp.pi / 2 + 0.006, _lowered_sin)
    yield "SIN", _odd("sin", pick(3, 6), eighth, mp.sin)
    yield (
        "COS",
        Fit(
            "cos(x) = 1 + x^2 P(x^2)",
            pick(4, 7),
            0,
            eighth**2,
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
        ),
    )
    yield "ASIN", _odd("asin", pick(5, 12), 0.5, mp.asin)
    yield "ATAN", _odd("atan", pick(8, 20), 1, mp.atan)


def constants(precision: int) -> Iterator[tuple[str, str, list[float]]]:
    yield "LN2", "log(2), in parts", parts(mp.ln2, precision, 2)
    yield "LOG2_E", "log2(e), in parts", parts(1 / mp.ln2, precision, 2)
    yield "LOG10_E", "log10(e), in parts", parts(1 / mp.ln10, precision, 2)
    yield "LOG10_2", "log10(2), in parts", parts(mp.log10(2), precision, 2)
    yield "HALF_PI", "pi/2, in positive parts", parts(mp.pi / 2, precision, 3, "d")
    yield "ERFCX_PIVOT", "the pivot of ERFCX", [float(ERFCX_PIVOTS[precision])]
    if precision == 53:
        yield "POW_CUBIC", "2 / (3 log(2)), in parts", parts(2 / (3 * mp.ln2), precision, 2)


def turns_per_radian(words: int) -> list[int]:
    with mp.workprec(64 * words + 64):
        bits = int(mp.ldexp(1 / (2 * mp.pi), 64 * words))
    return [bits >> 64 * place & (1 << 64) - 1 for place in reversed(range(words))]


def main() -> None:
    tables: dict[str, list[str]] = {}
    for dtype, precision in PRECISIONS.items():
        entries = list(constants(precision))
        for name, fit in fits(precision):
            found, error = solve(fit, precision)
            entries.append((name, f"{fit.formula}, to {error:.2g} * 2^-{precision}", found))
            print(dtype, name, entries[-1][1])
        for name, comment, values in entries:
            texts = [str(np.float32(v) if precision == 24 else v) for v in values]
            rows = (", ".join(texts[at : at + 3]) for at in range(0, len(texts), 3))
            lines = [f"    # {comment}", f"    {dtype}: (", *(f"        {r}," for r in rows)]
            tables.setdefault(name, []).extend([*lines, "    ),"])
    source = [
        '"""Written by tools/fit_polynomials.py. Coefficients come lowest first."""\n',
        "from fusec.dialects.dtypes import F32, F64, DType\n",
        "Table = dict[DType, tuple[float, ...]]\n",
        "# fmt: off",
        *("\n".join([f"{name}: Table = {{", *lines, "}"]) for name, lines in tables.items()),
        "# The fraction of 1 / (2 pi), 64 bits at a time.",
        "TURNS_PER_RADIAN = (",
        *(f"    0x{word:016X}," for word in turns_per_radian(19)),
        ")",
    ]
    TARGET.write_text("\n".join(source) + "\n")


if __name__ == "__main__":
    main()
