"""A ball's volume gathers at its shell and its equator, and a Gaussian's mass in an annulus."""

import numpy as np

import tallgrass as tg

rng = np.random.default_rng(0)
print("The share of points that lie outside, with its bound in brackets")
print("dimensions   shell of depth 3/d   slab of 2.5/√d   annulus √d ± 2")
for d in (10, 100, 1000):
    gaussian = rng.standard_normal((10_000, d))
    lengths, radii = np.linalg.norm(gaussian, axis=1), rng.random(10_000) ** (1 / d)
    heights = gaussian[:, 0] / lengths * radii
    pairs = [
        (radii < 1 - 3 / d, np.exp(-3)),
        (np.abs(heights) > 2.5 / d**0.5, tg.bounds.sub_gaussian(d**-0.5, 2.5 / d**0.5)),
        (np.abs(lengths - d**0.5) > 2, tg.bounds.gaussian_annulus(d, 2)),
    ]
    print(f"{d:10}", *(f"{outside.mean():10.4f} ({bound:.3f})" for outside, bound in pairs))
