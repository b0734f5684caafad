"""Complex numbers under `@fusec.jit`, against NumPy."""

import cmath

import numpy as np
import pytest
from support import as_tuple, lowered

import fusec

TYPES = [np.complex64, np.complex128]


def draw(*shape, dtype=np.complex128, seed=0):
    re, im = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asarray(re + 1j * im, dtype)


def assert_near(actual, expected, ulps=64):
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert type(got) is type(wanted)
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = ulps * np.finfo(wanted.dtype).eps if wanted.dtype.kind in "fc" else 0
        typical = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * typical)


def check(function, *arguments, ulps=64, **options):
    """Compares the results and the arguments afterwards, of the jitted and the plain function."""
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    with np.errstate(all="ignore"):
        expected = function(*copies)
    actual = fusec.jit(function, strict=True, **options)(*arguments)
    assert_near((*as_tuple(actual), *arguments), (*as_tuple(expected), *copies), ulps)


@pytest.mark.parametrize("dtype", TYPES)
def test_arithmetic(dtype, target):
    def function(z, w, x):
        return (z * w - x) / (w + 2j), abs(z), np.where(z == w, -z, z.conj() ** 2)

    z, w = draw(3, 37, dtype=dtype), draw(37, dtype=dtype)
    z[1, ::3] = w[::3]
    check(function, z, w, draw(3, 1, dtype=dtype).real.copy(), target=target)


def test_the_numba_target():
    def function(z, c):
        z[1:] *= c
        return np.exp(z) / c, z @ z.T

    check(function, draw(12, 20)[:, ::-1], 2 - 1j, target="numba")


def test_views_and_layouts():
    def function(z, w):
        return z * w, z[::2, ::-1] + 1, np.concatenate([z, w]).T.copy(), z.real + w.imag

    z, w = draw(20, 33), draw(66, 20, seed=1)[::-2].T
    check(function, z, w)
    assert fusec.jit(lambda z: z * z)(z.T).flags.f_contiguous


def test_indexing_and_updates():
    def function(z, w, at):
        z[1:3] *= w
        z[at, 0] = w[at]
        np.add.at(w, at, z[0, at])
        z[z.real > 1] = 1j
        return z[at], np.pad(w, 2, constant_values=2j), np.roll(w, 1), np.tril(z)

    check(function, draw(9, 40), draw(40), np.array([3, 1, -1, 3]))


def test_parts_are_writable_views():
    def function(z, x):
        part = z.imag
        z.real = x
        part[1:3] += z.real[:2]
        made = np.zeros_like(z)
        made.imag = z.real
        made.real[::2] = 3
        return made, part

    z = draw(50)
    check(function, z, draw(50).imag.copy())
    assert np.shares_memory(fusec.jit(lambda z: z.imag, strict=True)(z), z)


def test_updates_in_place_read_the_old_values(target):
    def function(z, w):
        z *= w
        w[1:] = w[:-1] * 1j
        w.real, w.imag = w.imag.copy(), w.real.copy()

    check(lambda z, w: function(z, w) or (), draw(300), draw(300, seed=1), target=target)


@pytest.mark.parametrize(
    "function",
    [lambda z: np.multiply(z, z, out=z), lambda z: z + z.conj().T, lambda z: abs(z[::-1, ::2])],
)
def test_interleaved_data_moves_in_whole_vectors(function, vector_bits):
    check(function, z := draw(200, 200))
    report = fusec.jit(function).explain(z)
    assert len(report.launches) == 1 and "Slow paths" not in str(report)


def test_masks():
    def function(z):
        upper, changed = z[z.imag > 0], z[z.real > 0]
        changed.imag = 0
        return upper.real.sum(), upper.conj().mean(), changed, z.sum().imag

    check(function, draw(50))


def test_an_update_stores_only_its_part():
    def function(z):
        z[5:9] *= 2j
        z.imag[20] = 1

    check(lambda z: function(z) or z, draw(100_000))
    assert lowered(fusec.jit(function), draw(100_000))[1] == 0


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions(dtype):
    def function(z):
        sums = z.sum(), z.mean(0), z.cumsum(1), z.sum(1, where=z.real > 0), z.any()
        return *sums, z.var(1, ddof=1), z.std(), np.linalg.norm(z), np.linalg.norm(z, 1, 0)

    check(function, draw(7, 45, dtype=dtype))


def test_products_along_axes():
    check(lambda z: (z.prod(), z.prod(0, keepdims=True), z.cumprod(1), z[:0].prod(0)), draw(4, 9))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 3), (3, 3)),
        ((2, 5, 40), (40, 21)),
        ((300, 33), (33, 21)),
        ((40,), (40, 9)),
        ((4, 0), (0, 3)),
    ],
)
def test_matrix_products(left, right):
    check(lambda a, b: a @ b, draw(*left), draw(*right, seed=1))


def test_products_that_conjugate():
    def function(a, b):
        v, w = a[0], b[1]
        signal = np.correlate(v, w[:4]), np.convolve(v, w[:3], "same")
        return np.vdot(a, b), np.vecdot(a, b), np.vecmat(v, b.T), np.cov(a), *signal

    check(function, draw(5, 20), draw(5, 20, seed=1))
    check(lambda a, b: np.einsum("ij,kj->ki", a.conj(), b.real), draw(12, 20), draw(9, 20))


def test_a_product_runs_on_blas():
    check(lambda a, b: a @ b.T, draw(20, 30), draw(10, 30), placement={"matmul": "library"})


def test_other_functions():
    def function(z):
        special = np.nan_to_num(z / 0 * (z.real > 0)).imag > 0
        casts = z.astype(np.complex64), z.astype(bool), z.real.astype(complex)
        found = np.interp(z.real, np.arange(30.0), z), np.average(z, weights=z.real**2)
        return (
            np.angle(z),
            z.round(1),
            np.isclose(z, z.conj()),
            np.iscomplex(z),
            special,
            *casts,
            *found,
        )

    check(function, draw(30))


def test_scalars_promote_as_numpys_do_and_need_one_trace(target):
    def function(x, c, s):
        return x * c, x + s, x * 1j, x[0] * cmath.exp(c) * complex(c.imag, 2), c * c

    jitted, x = fusec.jit(function, strict=True, target=target), np.arange(5, dtype=np.float32)
    for c in (1 + 2j, 0.5 - 1j):
        assert_near(jitted(x, c, np.complex128(c)), function(x, c, np.complex128(c)))
    assert len(jitted._variants) == 1


@pytest.mark.parametrize(
    "function", [np.max, np.argmin, np.sort, lambda z: z < 1j, lambda z: np.clip(z, 0, 1)]
)
def test_what_orders_complex_numbers_is_left_to_numpy(function):
    z = draw(9)
    assert_near(fusec.jit(lambda z: function(z + 1))(z), function(z + 1))


def test_a_python_complex_does_not_fit_a_real_array():
    def function(x):
        x[0] = 1j

    with pytest.raises(TypeError):
        fusec.jit(function)(np.zeros(3))


def test_a_loop_whose_shapes_are_powers_of_its_counter_unrolls():
    def fft(z, stages):
        y = z.reshape(1, -1)
        for i in range(stages):
            even, odd = y.reshape(2**i, 2, -1).transpose(1, 0, 2)
            odd = odd * np.exp(-1j * np.pi * np.arange(2**i) / 2**i)[:, None]
            y = np.concatenate([even + odd, even - odd])
        return y.ravel()

    assert_near(fusec.jit(fft, strict=True)(z := draw(512), 9), np.fft.fft(z))


def test_a_constant_that_repeats_is_kept_once():
    def function(z):
        zeros = np.meshgrid([0.0, -0.0] * 20, np.arange(300))[0]
        return z * np.meshgrid(1j * np.arange(40), np.arange(300))[0], np.copysign(z.real, zeros)

    check(function, z := draw(300, 40))
    assert "tensor<1x40xcomplex<f64>>" in fusec.jit(function).ir(z)


def escape_times(xs, ys, limit):
    counts = np.zeros((len(xs), len(ys)), np.int64)
    for i in range(len(xs)):
        for j in range(len(ys)):
            c, z, n = complex(xs[i], ys[j]), 0j, 0
            while abs(z) <= 2 and n < limit:
                z = z * z + c
                n += 1
            counts[i, j] = n
    return counts, z


def newton(start, steps):
    z = start
    for _ in range(steps):
        z -= (z**3 - 1) / (3 * z**2)
        if z.imag > 5 or z == 1:
            z = -z.conjugate()
    return z, z.real, z**-2


def transform(x):
    y, total = np.zeros(len(x), complex), 0
    for k in range(len(x)):
        turn = cmath.exp(-2j * cmath.pi * k / len(x))
        factor, s = 1, 0j
        for n in range(len(x)):
            s += x[n] * factor
            factor *= turn
        y[k] = s
        total += s * cmath.rect(1, k) + cmath.phase(turn)
    return y, total, 1j * x[0].real


@pytest.mark.parametrize(
    ("function", "arguments", "ulps"),
    [
        (escape_times, (np.linspace(-2, 0.5, 40), np.linspace(-1, 1, 30), 50), 0),
        (newton, (0.3 + 0.8j, 20), 0),
        (transform, (draw(24),), 64),
    ],
)
def test_python_complex_numbers_in_loops(function, arguments, ulps):
    check(function, *arguments, ulps=ulps)
    assert "scf." in fusec.jit(function).ir(*arguments)


def test_python_complex_numbers_raise_pythons_errors():
    jitted = fusec.jit(newton)
    jitted(1j, 20)
    with pytest.raises(ZeroDivisionError):
        jitted(0j, 20)
    with pytest.raises(OverflowError):
        jitted(1e200 + 0j, 20)


def special_values(dtype):
    info = np.finfo(dtype)
    near_overflow = np.log(info.max) + 0.25
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-9, 0.6, 0.8, 1, 2, 20, near_overflow]
    parts = np.array([*sizes, np.sqrt(info.max) * 4, info.max, np.inf], info.dtype)
    parts = np.concatenate([parts, -parts, [np.nan]], dtype=info.dtype)
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def assert_parts_agree(got, wanted, z, ulps):
    """Compares each part by itself, and the signs of zeros and infinities where C defines them."""
    info, is_wrong = np.finfo(wanted.dtype), np.zeros(wanted.shape, bool)
    has_signs = ~np.isnan(wanted) & ~np.isnan(z) & (np.isfinite(z.real) | np.isfinite(z.imag))
    for a, b in (got.real, wanted.real), (got.imag, wanted.imag):
        a, b = np.where(has_signs, (a, b), np.abs((a, b)))
        is_wrong |= ~np.isclose(a, b, ulps * info.eps, info.tiny * 8, equal_nan=True)
        is_wrong |= np.signbit(a) != np.signbit(b)
    cases = zip(z[is_wrong], got[is_wrong], wanted[is_wrong], strict=True)
    assert not is_wrong.any(), "\n".join(f"{x}: {a}, not {b}" for x, a, b in [*cases][:12])


FUNCTIONS = [
    *(np.abs, np.sqrt, np.exp, np.log, np.log10, np.sign, np.reciprocal),
    *(np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh),
    *(np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh),
]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_functions_at_special_values(function, dtype):
    z = np.concatenate([special_values(dtype), draw(500, dtype=dtype) * 3])
    with np.errstate(all="ignore"):
        assert_parts_agree(fusec.jit(lambda z: function(z), strict=True)(z), function(z), z, 8)


@pytest.mark.parametrize("dtype", TYPES)
def test_division_at_special_values(dtype):
    z = special_values(dtype)
    a, b = (x.ravel() for x in np.broadcast_arrays(z[:, None], z[::5]))
    with np.errstate(all="ignore"):
        for divisor in b, b.real:
            actual = fusec.jit(lambda a, b: a / b, strict=True)(a, divisor)
            assert_parts_agree(actual, a / divisor, b, 2)


def test_powers():
    z = np.concatenate([draw(20), [0, 1j, -4]])[:, None]
    exponents = np.array([0, 1, 2, 3, 7, -2, 0.5, -1.5, 1j, 2 + 1j])
    check(lambda z, p: (z**p, z**3, z**-3, z**0.5, z**1.5, 2**z), z, exponents)
    assert fusec.jit(lambda z, n: z**n)(z, 6)[-2] == -1


def test_a_turn_needs_no_real_exponential():
    def function(k, n):
        return np.exp(-2j * np.pi * k / n), cmath.exp(2j * float(k[3]) / n)

    check(function, k := np.array([0, 1, 2, 3.5, np.inf, np.nan]), 7)
    assert "graph.exp" not in str(fusec.jit(function).explain(k, 7))


def test_exponentials():
    check(
        lambda z: (np.exp(-2j * z.real), np.expm1(z), np.exp2(z), np.log1p(z), np.log2(z)), draw(40)
    )
