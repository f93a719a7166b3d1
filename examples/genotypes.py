"""From genotypes with gaps to principal components, and a test of each marker that allows for ancestry.

The people are simulated: three populations, which differ in their alleles and in the trait.
"""

import numpy as np

import tallgrass as tg

rng = np.random.default_rng(0)
people, markers, causal = 1500, 6000, [100, 2500, 4000]
population = rng.integers(3, size=people)
common = rng.uniform(0.2, 0.8, markers)
frequencies = rng.beta(30 * common, 30 * (1 - common), (3, markers))
calls = rng.binomial(2, frequencies[population]).astype(np.int8)
trait = 0.4 * calls[:, causal].sum(axis=1) + population + rng.normal(size=people)
calls[rng.random(calls.shape) < 0.02] = -1
np.save("genotypes.npy", calls)

genotypes = tg.read("genotypes.npy", na=-1)
ancestry = tg.pca(genotypes, 2, scale=True, missing="impute", out="runs/ancestry", keep=["scores"])
print(f"Two components explain {ancestry.explained_variance_ratio.sum():.1%} of the variance")

plain = tg.scan(genotypes.fill("mean"), trait, out="runs/plain")
adjusted = tg.scan(genotypes.fill("mean"), trait, ancestry.scores, out="runs/adjusted")
for name, tests in (("Without the components", plain), ("With them", adjusted)):
    print(f"{name}, {np.sum(tests.pvalues < 0.05 / markers):,} markers pass Bonferroni's threshold")
print(adjusted.summary().nsmallest(5, "p"))
