"""`method="auto"` beside the quicker of the two methods that it chooses between."""

import itertools
import warnings
from functools import partial

import numpy as np
from harness import Row, timed
from scipy import sparse

import tallgrass as tg

SHAPES = [
    (200_000, 300, 1),
    (50_000, 1000, 1),
    (20_000, 2000, 1),
    (8000, 4000, 1),
    (200_000, 1000, 0.02),
    (100_000, 2000, 0.05),
    (100_000, 3000, 0.003),
    (100_000, 5000, 0.01),
]


def matrix(rows, width, density, decay):
    """In memory. The model of costs was fitted to these shapes."""
    rng, scales = np.random.default_rng(0), np.arange(1, width + 1) ** -decay
    if density == 1:
        return rng.standard_normal((rows, width)) * scales
    return sparse.random_array((rows, width), density=density, format="csr", rng=rng) @ sparse.diags_array(
        scales
    )


def ratios(decay):
    warnings.simplefilter("ignore", tg.ConvergenceWarning)
    for shape, k in itertools.product(SHAPES, (5, 50)):
        data = matrix(*shape, decay)
        data = data.sorted_indices() if sparse.issparse(data) else data
        calls = [partial(tg.pca, data, k, method=method) for method in ("auto", "exact", "randomized")]
        (auto, fit), (exact, _), (randomized, other) = timed(*calls, repeats=1)
        # A method that it took outright is the same work, and is not timed against itself.
        is_outright = fit.passes == (1 if fit.method == "exact" else other.passes)
        auto = {"exact": exact, "randomized": randomized}[fit.method] if is_outright else auto
        print(
            shape,
            k,
            f"{fit.method} {auto:.2f} s, {fit.passes} passes; exact {exact:.2f} s; randomized "
            f"{randomized:.2f} s in {other.passes} passes",
            flush=True,
        )
        yield auto / min(exact, randomized), "{:,} x {:,} at density {}".format(*shape) + f", k = {k}"


def rows():
    tg.pca(matrix(5000, 500, 0.05, 0.5), 5), tg.pca(matrix(5000, 500, 0.05, 0.5), 5, method="randomized")
    for decay, spectrum in ((0.5, "values that fall as 1 / √i"), (0.0, "pure noise")):
        found = sorted(ratios(decay))
        (worst, where), within = found[-1], sum(ratio <= 1.3 for ratio, _ in found)
        work = f"`pca` by `auto`, {len(found)} shapes, densities and k; {spectrum}"
        yield Row(
            work,
            "the quicker method",
            "",
            "",
            f"at worst {worst:.2f}x the time",
            "1.3x",
            worst <= 1.3,
            f"{within} within it; the worst is {where}",
        )
