"""The Ising model on a torus: its magnetisation as the temperature falls."""

import numpy as np

import tallgrass as tg

SIDE = 4


def energy(x):
    spins = (2 * x - 1).reshape(-1, SIDE, SIDE)
    return -(spins * (np.roll(spins, 1, axis=1) + np.roll(spins, 1, axis=2))).sum(axis=(1, 2))


def magnetisation(draws):
    return np.abs(2 * draws["x"].mean(axis=-1) - 1)


if __name__ == "__main__":
    for beta in (0.1, 0.2, 0.3):
        samples = tg.gibbs(energy, SIDE**2, beta=beta, chains=128, draws=300)
        mean, error = samples.expect(magnetisation)
        print(f"beta {beta}: magnetisation {mean:.3f} ± {error:.3f}, converged {samples.converged}")
