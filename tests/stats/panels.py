"""Seeded, unbalanced panels of workers in firms, and pyfixest's fits of them."""

import warnings

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

ERRORS = {
    "classical": ({}, "iid"),
    "hc1": ({"cov": "hc1"}, "hetero"),
    "worker": ({"cov": "cluster", "groups": "worker"}, {"CRV1": "worker"}),
    "region": ({"cov": "cluster", "groups": "region"}, {"CRV1": "region"}),
    "two ways": ({"cov": "cluster", "groups": ["firm", "year"]}, {"CRV1": "firm + year"}),
}


def panel(seed=0, rows=3000, workers=700, firms=60, graph="random"):
    """Firms lie in regions. In a `graph` that is a "chain" a worker meets only two neighbouring firms, and in
    one of "islands" only the firms of one region."""
    rng = np.random.default_rng(seed)
    worker, year = (workers * rng.random(rows) ** 2).astype(int), rng.integers(2000, 2012, size=rows)
    firm = {
        "random": rng.integers(firms, size=rows),
        "chain": worker % firms + (rng.random(rows) < 0.1),
        "islands": worker % (firms // 4) * 4 + rng.integers(4, size=rows),
    }[graph]
    level = rng.normal(size=workers)[worker] / 2 + rng.normal(size=firms + 1)[firm] / 2 + np.sin(year) / 4
    a, b, z1, z2, shock, noise = rng.normal(size=(6, rows))
    frame = pd.DataFrame(
        {"worker": worker, "firm": firm, "year": year, "region": firm // 4, "z1": z1, "z2": z2}
    )
    frame = frame.assign(a=a + level, b=b, x=z1 + z2 / 2 + shock + level, kind=rng.choice(list("pqr"), rows))
    eta = 0.4 * frame.a - 0.3 * b + level
    return frame.assign(
        y=eta + frame.x + shock + noise * (1 + np.abs(b)),
        visits=rng.poisson(np.exp(eta)),
        spent=np.exp(eta) * rng.gamma(2, size=rows),
        won=(eta > rng.logistic(size=rows)).astype(int),
        w=rng.uniform(0.2, 3, rows),
        t=rng.uniform(1, 4, rows),
    )


def fixest(name, formula, frame, **options):
    import pyfixest

    tight = {"iwls_tol": 1e-13, "iwls_maxiter": 100} if name != "feols" else {}
    demeaner = pyfixest.MapDemeaner(fixef_tol=1e-12, fixef_maxiter=1_000_000)
    with warnings.catch_warnings(action="ignore"):
        return getattr(pyfixest, name)(formula, frame, demeaner=demeaner, **tight, **options)


def assert_agrees(fit, coef, stderr):
    found = fit.summary().dropna(subset="coef")
    assert sorted(found.index) == sorted(coef.index)
    assert_allclose(found.coef, coef[found.index], rtol=1e-7, atol=1e-10)
    assert_allclose(found.stderr, stderr[found.index], rtol=1e-5)
