"""Programs from scientific and data-analysis code."""

import math

import numpy as np
from workload import erf, normals, workload

FLAT = {"small": (1001,), "cache": (200_003,), "memory": (8_000_009,)}
GRIDS = {"small": (33, 47), "cache": (509, 521), "memory": (3001, 3011)}


def in_numexpr(text, names):
    def build(*_):
        import numexpr

        return lambda *arrays: numexpr.evaluate(text, dict(zip(names.split(), arrays, strict=True)))

    return build


@workload(
    "programs",
    lambda random, n: [random.uniform(low, 2 * low, n, dtype=np.float64) for low in (50, 50, 0.5)],
    **FLAT,
)
def black_scholes(xp):
    error_function = erf(xp)

    def f(spot, strike, years, rate=0.03, volatility=0.2):
        spread = volatility * xp.sqrt(years)
        d1 = (xp.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
        n1, n2 = (0.5 + 0.5 * error_function(d * math.sqrt(0.5)) for d in (d1, d1 - spread))
        return spot * n1 - strike * xp.exp(-rate * years) * n2

    return f


@workload(
    "programs",
    lambda random, n: [random.uniform(-1.5, 1.5, n, dtype=np.float64) for _ in range(4)],
    **FLAT,
)
def haversine(xp):
    def f(lat1, lon1, lat2, lon2):
        across = xp.cos(lat1) * xp.cos(lat2) * xp.sin((lon2 - lon1) / 2) ** 2
        return 12742 * xp.arcsin(xp.sqrt(xp.sin((lat2 - lat1) / 2) ** 2 + across))

    return f


haversine.spellings["numexpr"] = in_numexpr(
    "12742 * arcsin(sqrt(sin((c - a) / 2)**2 + cos(a) * cos(c) * sin((d - b) / 2)**2))", "a b c d"
)


@workload("programs", normals(1, np.float64), **GRIDS)
def heat_stencil(xp):
    def f(u):
        center = u[1:-1, 1:-1]
        return center + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * center)

    return f


@heat_stencil.spelt("loop")
def _(*_):
    from numba import prange

    def f(u):
        out = np.empty((u.shape[0] - 2, u.shape[1] - 2))
        for i in prange(out.shape[0]):
            for j in range(out.shape[1]):
                around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
                out[i, j] = u[i + 1, j + 1] + 0.2 * (around - 4 * u[i + 1, j + 1])
        return out

    return f


@workload("programs", normals(1), **GRIDS)
def periodic_reaction(xp):
    def f(u):
        around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
        return u + 0.1 * (around - 4 * u + u - u * u * u)

    return f


@workload("programs", normals(1), small=(101, 13), cache=(5003, 100), memory=(200_003, 100))
def standardize_columns(xp):
    return lambda x: (x - x.mean(0)) / x.std(0)


standardize_columns.spellings["torch"] = lambda *_: (
    lambda x: (x - x.mean(0)) / x.std(0, correction=0)
)


@workload(
    "programs", lambda random, n: [random.normal(n, 3)], small=(31,), cache=(509,), memory=(3001,)
)
def n_body_forces(xp):
    def f(position):
        offset = position[None, :, :] - position[:, None, :]
        squared = (offset * offset).sum(-1, keepdims=True) + 0.01
        return (offset / (squared * xp.sqrt(squared))).sum(1)

    return f


@n_body_forces.spelt("loop")
def _(*_):
    from numba import prange

    def f(p):
        out = np.empty_like(p)
        for i in prange(len(p)):
            fx = fy = fz = np.float32(0)
            for j in range(len(p)):
                x, y, z = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
                squared = x * x + y * y + z * z + np.float32(0.01)
                scale = np.float32(1) / (squared * np.sqrt(squared))
                fx, fy, fz = fx + x * scale, fy + y * scale, fz + z * scale
            out[i, 0], out[i, 1], out[i, 2] = fx, fy, fz
        return out

    return f


@workload(
    "programs",
    lambda random, *shape: [
        random.integers(256, *shape, 3, dtype=np.uint8),
        *normals(2)(random, 3),
    ],
    **GRIDS,
)
def normalize_image(xp):
    scale = np.float32(1 / 255) if xp is np else 1 / 255
    return lambda image, mean, gain: (image * scale - mean) * gain


@workload(
    "programs", lambda random, n: [random.normal(n, n)], small=(37,), cache=(701,), memory=(4001,)
)
def symmetrize(xp):
    return lambda a: 0.5 * (a + a.T)


@workload("programs", lambda random, *shape: [random.uniform(0, 1, *shape)], **GRIDS)
def row_distribution(xp):
    return lambda p: xp.cumsum(p / p.sum(-1, keepdims=True), -1)


@workload(
    "programs",
    lambda random, n, k, d: [random.normal(n, d), random.normal(k, d)],
    small=(101, 5, 16),
    cache=(5003, 20, 32),
    memory=(100_003, 20, 50),
)
def nearest_centroid(xp):
    return lambda x, centers: xp.amin(((x[:, None] - centers[None]) ** 2).sum(-1), -1)


@workload("programs", normals(3, np.float64), **FLAT)
def polynomial(xp):
    return lambda a, b, c: 2 * a + 3 * b**2 - a * c + 0.25 * c**3


polynomial.spellings["numexpr"] = in_numexpr("2*a + 3*b**2 - a*c + 0.25*c**3", "a b c")


@polynomial.spelt("loop")
def _(*_):
    return lambda a, b, c: 2 * a + 3 * b**2 - a * c + 0.25 * c**3
