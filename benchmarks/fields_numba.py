"""The programs of fields_programs.py that numba refuses, changed no more than it asks."""

import numpy as np
from fields_programs import CX, CY, OPPOSITE, equilibrium, metropolis_sweep


def kalman(measurements, F, H, Q, R):
    x, P = np.zeros(F.shape[0]), np.eye(F.shape[0])
    track = np.empty((len(measurements), len(x)))
    for t, z in enumerate(measurements):
        x = F @ x
        P = F @ P @ F.T + Q
        if not np.isnan(z).any():
            y = z - H @ x
            K = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
            x = x + K @ y
            P = (np.eye(len(x)) - K @ H) @ P
        track[t] = x
    return track, P


def viterbi(observations, start, transition, emission):
    T, K = len(observations), len(start)
    log_a, log_b = np.log(transition), np.log(emission)
    delta = np.zeros((T, K))
    psi = np.zeros((T, K), dtype=np.int64)
    delta[0] = np.log(start) + log_b[:, observations[0]]
    for t in range(1, T):
        for j in range(K):
            scores = delta[t - 1] + log_a[:, j]
            psi[t, j] = np.argmax(scores)
            delta[t, j] = scores[psi[t, j]] + log_b[j, observations[t]]
    path = np.zeros(T, dtype=np.int64)
    path[-1] = np.argmax(delta[-1])
    for t in range(T - 2, -1, -1):
        path[t] = psi[t + 1, path[t + 1]]
    return path, delta[-1].max()


def k_means(X, k, max_iterations, tolerance):
    centres = X[:k].copy()
    for _ in range(max_iterations):
        distances = np.sqrt(((X[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2))
        labels = distances.argmin(axis=1)
        moved = centres.copy()
        for j in range(k):
            members = X[labels == j]
            if len(members) > 0:
                moved[j] = members.sum(axis=0) / len(members)
        shift = np.linalg.norm(moved - centres)
        centres = moved
        if shift < tolerance:
            break
    inertia = ((X - centres[labels]) ** 2).sum()
    return centres, labels, inertia


def lattice_boltzmann(obstacle, inflow, tau, steps):
    nx, ny = obstacle.shape
    rho = np.ones(obstacle.shape)
    f = equilibrium(rho, inflow * rho, 0 * rho)
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f * CX[:, None, None]).sum(axis=0) / rho
        uy = (f * CY[:, None, None]).sum(axis=0) / rho
        out = f - (f - equilibrium(rho, ux, uy)) / tau
        for i in range(9):
            out[i] = np.where(obstacle, f[OPPOSITE[i]], out[i])
        for i in range(9):
            for x in range(nx):
                for y in range(ny):
                    f[i, (x + CX[i]) % nx, (y + CY[i]) % ny] = out[i, x, y]
    return rho, ux, uy


def ising_from(spins, beta, sweeps, rng):
    magnetisation = np.zeros(sweeps)
    for sweep in range(sweeps):
        metropolis_sweep(spins, beta, rng)
        magnetisation[sweep] = abs(spins.mean())
    return magnetisation


def ising(spins, beta, sweeps, seed):
    return ising_from(spins, beta, sweeps, np.random.default_rng(seed))


ising.stays_in_python = True
