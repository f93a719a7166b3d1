"""Vertex covers of the Petersen graph under exp(-beta x size). As beta grows, the minimum covers remain."""

import numpy as np

import tallgrass as tg

EDGES = np.array(
    [pair for i in range(5) for pair in [(i, (i + 1) % 5), (i, i + 5), (i + 5, (i + 2) % 5 + 5)]]
)


def size_if_cover(x):
    return np.where((x[:, EDGES[:, 0]] | x[:, EDGES[:, 1]]).all(axis=1), x.sum(axis=1), np.inf)


if __name__ == "__main__":
    for beta in (0, 1, 2):
        samples = tg.gibbs(size_if_cover, 10, beta=beta, chains=128, draws=300, thin=1 + 2 * beta)
        share, error = samples.expect(lambda draws: draws["energy"] == 6)
        print(f"beta {beta}: {share:.3f} ± {error:.3f} of the draws are minimum covers")
