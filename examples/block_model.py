"""Two planted communities, with edge chances p within and q between. Recovery fades as p - q shrinks."""

import numpy as np

import tallgrass as tg

NODES, DEGREE = 600, 20
TRUTH = np.arange(NODES) % 2

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for contrast in (0.8, 0.5, 0.35, 0.25, 0.1):
        p, q = DEGREE / NODES * (1 + contrast), DEGREE / NODES * (1 - contrast)
        edges = np.argwhere(np.triu(rng.random((NODES, NODES)) < np.where(TRUTH[:, None] == TRUTH, p, q), 1))
        found = tg.communities(edges, k=2)
        agreement = np.mean(found.labels == TRUTH[found.nodes])
        print(f"p - q = {p - q:.4f}: {max(agreement, 1 - agreement):.1%} recovered")
    print(f"No method beats chance once the contrast is under {DEGREE**-0.5:.2f}.")
