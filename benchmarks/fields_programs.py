"""Ten programs from other fields, in plain NumPy, written with no regard for what fusec likes.

`NAME_inputs` makes the arguments of the program `NAME` from a generator and one of its `SIZES`.
"""

import numpy as np

SIZES = {
    "kalman": {"S": (2, 500), "L": (24, 2000)},
    "viterbi": {"S": (8, 2000), "L": (200, 2000)},
    "time_warping": {"S": (200, 40), "L": (3000, 150)},
    "k_means": {"S": (1000, 2, 4), "L": (50_000, 8, 10)},
    "multigrid": {"S": (33,), "L": (513,)},
    "bicgstab": {"S": (20,), "L": (110,)},
    "lattice_boltzmann": {"S": (60, 20, 100), "L": (400, 150, 40)},
    "molecules": {"S": (3, 50), "L": (9, 10)},
    "ising": {"S": (16, 20), "L": (128, 10)},
    "american_puts": {"S": (5, 100), "L": (10, 2000)},
}


class KalmanFilter:
    def __init__(self, F, H, Q, R):
        self.F, self.H, self.Q, self.R = F, H, Q, R
        self.x = np.zeros(F.shape[0])
        self.P = np.eye(F.shape[0])

    def predict(self):
        self.x = self.F @ self.x
        self.P = self.F @ self.P @ self.F.T + self.Q

    def update(self, z):
        y = z - self.H @ self.x
        S = self.H @ self.P @ self.H.T + self.R
        K = self.P @ self.H.T @ np.linalg.inv(S)
        self.x = self.x + K @ y
        self.P = (np.eye(len(self.x)) - K @ self.H) @ self.P


def kalman(measurements, F, H, Q, R):
    kf = KalmanFilter(F, H, Q, R)
    track = []
    for z in measurements:
        kf.predict()
        if not np.isnan(z).any():
            kf.update(z)
        track.append(kf.x.copy())
    return np.array(track), kf.P


def kalman_inputs(rng, axes, steps):
    F = np.eye(2 * axes) + 0.1 * np.eye(2 * axes, k=axes)
    measurements = rng.normal(size=(steps, axes)).cumsum(axis=0)
    measurements[rng.random(steps) < 0.05] = np.nan
    return measurements, F, np.eye(axes, 2 * axes), 0.01 * np.eye(2 * axes), np.eye(axes)


def viterbi(observations, start, transition, emission):
    T, K = len(observations), len(start)
    log_a, log_b = np.log(transition), np.log(emission)
    delta = np.zeros((T, K))
    psi = np.zeros((T, K), dtype=np.int64)
    delta[0] = np.log(start) + log_b[:, observations[0]]
    for t in range(1, T):
        scores = delta[t - 1][:, None] + log_a
        psi[t] = np.argmax(scores, axis=0)
        delta[t] = np.max(scores, axis=0) + log_b[:, observations[t]]
    path = np.zeros(T, dtype=np.int64)
    path[-1] = np.argmax(delta[-1])
    for t in range(T - 2, -1, -1):
        path[t] = psi[t + 1, path[t + 1]]
    return path, delta[-1].max()


def viterbi_inputs(rng, states, steps):
    transition, emission = (rng.dirichlet(np.ones(n), states) for n in (states, 30))
    return rng.integers(30, size=steps), np.full(states, 1 / states), transition, emission


def time_warping(a, b, window):
    n, m = len(a), len(b)
    w = max(window, abs(n - m))
    D = np.full((n + 1, m + 1), np.inf)
    D[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(max(1, i - w), min(m, i + w) + 1):
            cost = (a[i - 1] - b[j - 1]) ** 2
            D[i, j] = cost + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    i, j = n, m
    path = [(i - 1, j - 1)]
    while i > 1 or j > 1:
        move = np.argmin(np.array([D[i - 1, j - 1], D[i - 1, j], D[i, j - 1]]))
        if move == 0:
            i, j = i - 1, j - 1
        elif move == 1:
            i -= 1
        else:
            j -= 1
        path.append((i - 1, j - 1))
    return np.sqrt(D[n, m]), np.array(path[::-1])


def time_warping_inputs(rng, length, window):
    return rng.normal(size=length).cumsum(), rng.normal(size=length - 7).cumsum(), window


def k_means(X, k, max_iterations, tolerance):
    centres = X[:k].copy()
    for _ in range(max_iterations):
        distances = np.linalg.norm(X[:, None, :] - centres[None, :, :], axis=2)
        labels = distances.argmin(axis=1)
        moved = centres.copy()
        for j in range(k):
            members = X[labels == j]
            if len(members) > 0:
                moved[j] = members.mean(axis=0)
        shift = np.linalg.norm(moved - centres)
        centres = moved
        if shift < tolerance:
            break
    inertia = ((X - centres[labels]) ** 2).sum()
    return centres, labels, inertia


def k_means_inputs(rng, points, features, k):
    blobs = 2 * rng.normal(size=(k, features))
    return blobs[rng.integers(k, size=points)] + rng.normal(size=(points, features)), k, 15, 1e-6


def smooth(u, f, h, sweeps):
    for _ in range(sweeps):
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] = 0.2 * u[1:-1, 1:-1] + 0.2 * (neighbours + h * h * f[1:-1, 1:-1])
    return u


def residual(u, f, h):
    r = np.zeros_like(u)
    neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    r[1:-1, 1:-1] = f[1:-1, 1:-1] + (neighbours - 4 * u[1:-1, 1:-1]) / h**2
    return r


def v_cycle(u, f, h):
    if u.shape[0] <= 3:
        u[1, 1] = 0.25 * h * h * f[1, 1]
        return u
    u = smooth(u, f, h, 3)
    r = residual(u, f, h)
    coarse = r[::2, ::2].copy()
    coarse[1:-1, 1:-1] = 0.5 * r[2:-2:2, 2:-2:2] + 0.125 * (
        r[1:-3:2, 2:-2:2] + r[3:-1:2, 2:-2:2] + r[2:-2:2, 1:-3:2] + r[2:-2:2, 3:-1:2]
    )
    e = v_cycle(np.zeros_like(coarse), coarse, 2 * h)
    u[::2, ::2] += e
    u[1::2, ::2] += 0.5 * (e[:-1] + e[1:])
    u[::2, 1::2] += 0.5 * (e[:, :-1] + e[:, 1:])
    u[1::2, 1::2] += 0.25 * (e[:-1, :-1] + e[1:, :-1] + e[:-1, 1:] + e[1:, 1:])
    return smooth(u, f, h, 3)


def multigrid(f, tolerance):
    h = 1.0 / (f.shape[0] - 1)
    u = np.zeros_like(f)
    history = [np.abs(residual(u, f, h)).max()]
    while history[-1] > tolerance * history[0] and len(history) < 50:
        u = v_cycle(u, f, h)
        history.append(np.abs(residual(u, f, h)).max())
    return u, np.array(history)


def multigrid_inputs(rng, side):
    return rng.normal(size=(side, side)), 1e-7


def csr_product(data, indices, indptr, x):
    y = np.zeros(len(indptr) - 1)
    for row in range(len(y)):
        for k in range(indptr[row], indptr[row + 1]):
            y[row] += data[k] * x[indices[k]]
    return y


def bicgstab(data, indices, indptr, b, tolerance, max_iterations):
    x = np.zeros_like(b)
    r = b - csr_product(data, indices, indptr, x)
    shadow = r.copy()
    rho = alpha = omega = 1.0
    v, p = np.zeros_like(b), np.zeros_like(b)
    target = tolerance * np.linalg.norm(b)
    for iteration in range(max_iterations):
        rho_new = np.dot(shadow, r)
        if rho_new == 0.0:
            raise RuntimeError("BiCGSTAB broke down")
        p = r + (rho_new / rho) * (alpha / omega) * (p - omega * v)
        v = csr_product(data, indices, indptr, p)
        alpha = rho_new / np.dot(shadow, v)
        s = r - alpha * v
        t = csr_product(data, indices, indptr, s)
        omega = np.dot(t, s) / np.dot(t, t)
        x += alpha * p + omega * s
        r = s - omega * t
        rho = rho_new
        if np.linalg.norm(r) < target:
            return x, iteration + 1
    return x, max_iterations


def bicgstab_inputs(rng, side):
    n = side * side
    columns = np.arange(n)[:, None] + [-side, -1, 0, 1, side]
    inside = (columns >= 0) & (columns < n)
    data = ([-1.2, -1.1, 5.5, -0.9, -0.8] + 0.1 * rng.random((n, 5)))[inside]
    indptr = np.append(0, inside.sum(axis=1).cumsum()).astype(np.int32)
    return data, columns[inside].astype(np.int32), indptr, rng.normal(size=n), 1e-8, 200


CX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
CY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
WEIGHTS = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])


def equilibrium(rho, ux, uy):
    feq = np.empty((9, rho.shape[0], rho.shape[1]))
    speed = ux**2 + uy**2
    for i in range(9):
        cu = CX[i] * ux + CY[i] * uy
        feq[i] = WEIGHTS[i] * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * speed)
    return feq


def lattice_boltzmann(obstacle, inflow, tau, steps):
    rho = np.ones(obstacle.shape)
    f = equilibrium(rho, inflow * rho, 0 * rho)
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f * CX[:, None, None]).sum(axis=0) / rho
        uy = (f * CY[:, None, None]).sum(axis=0) / rho
        out = f - (f - equilibrium(rho, ux, uy)) / tau
        for i in range(9):
            out[i, obstacle] = f[OPPOSITE[i], obstacle]
        for i in range(9):
            f[i] = np.roll(np.roll(out[i], CX[i], axis=0), CY[i], axis=1)
    return rho, ux, uy


def lattice_boltzmann_inputs(rng, nx, ny, steps):
    x, y = np.ogrid[:nx, :ny]
    return (x - nx / 4) ** 2 + (y - ny / 2) ** 2 < (ny / 6) ** 2, 0.05, 0.7, steps


def lennard_jones(positions, box, cutoff):
    forces = np.zeros_like(positions)
    potential = 0.0
    for i in range(len(positions) - 1):
        d = positions[i] - positions[i + 1 :]
        d -= box * np.rint(d / box)
        r2 = np.sum(d * d, axis=1)
        inverse6 = np.where(r2 < cutoff**2, 1.0 / r2**3, 0.0)
        pair = (24 * inverse6 * (2 * inverse6 - 1) / r2)[:, None] * d
        forces[i] += pair.sum(axis=0)
        forces[i + 1 :] -= pair
        potential += np.sum(4 * inverse6 * (inverse6 - 1))
    return forces, potential


def molecules(positions, velocities, box, dt, steps):
    forces, potential = lennard_jones(positions, box, 2.5)
    energies = []
    for _ in range(steps):
        velocities += 0.5 * dt * forces
        positions += dt * velocities
        positions %= box
        forces, potential = lennard_jones(positions, box, 2.5)
        velocities += 0.5 * dt * forces
        energies.append(potential + 0.5 * np.sum(velocities**2))
    return np.array(energies)


def molecules_inputs(rng, side, steps):
    positions = 1.2 * (np.indices((side,) * 3).reshape(3, -1).T.copy() + 0.5)
    return positions, rng.normal(size=positions.shape), 1.2 * side, 0.002, steps


def metropolis_sweep(spins, beta, rng):
    n = spins.shape[0]
    for _ in range(n * n):
        i = rng.integers(0, n)
        j = rng.integers(0, n)
        around = spins[(i + 1) % n, j] + spins[i - 1, j] + spins[i, (j + 1) % n] + spins[i, j - 1]
        change = 2 * spins[i, j] * around
        if change <= 0 or rng.random() < np.exp(-beta * change):
            spins[i, j] *= -1


def ising(spins, beta, sweeps, seed):
    rng = np.random.default_rng(seed)
    magnetisation = np.zeros(sweeps)
    for sweep in range(sweeps):
        metropolis_sweep(spins, beta, rng)
        magnetisation[sweep] = abs(spins.mean())
    return magnetisation


def ising_inputs(rng, side, sweeps):
    return rng.choice([-1, 1], size=(side, side)), 0.42, sweeps, 7


def binomial_put(spot, strike, rate, sigma, years, steps):
    dt = years / steps
    up = np.exp(sigma * np.sqrt(dt))
    p = (np.exp(rate * dt) - 1 / up) / (up - 1 / up)
    discount = np.exp(-rate * dt)
    prices = spot * up ** np.arange(-steps, steps + 1, 2)
    values = np.maximum(strike - prices, 0.0)
    for _ in range(steps):
        prices = prices[:-1] * up
        values = discount * (p * values[1:] + (1 - p) * values[:-1])
        values = np.maximum(values, strike - prices)
    return values[0]


def american_puts(spot, strikes, rate, sigma, years, steps):
    return np.array([binomial_put(spot, strike, rate, sigma, years, steps) for strike in strikes])


def american_puts_inputs(rng, strikes, steps):
    return 100.0, np.linspace(80, 120, strikes), 0.05, 0.25, 1.0, steps
