"""The memory of leave-one-out on many observations, and its error against the closed form."""

import numpy as np
from harness import Row, fresh, peak_memory, timed, warm_cluster
from scipy import stats

import tallgrass as tg


def regression(x, y):
    import numpyro
    from numpyro.distributions import Normal

    numpyro.sample("y", Normal(x @ numpyro.sample("coef", Normal().expand(x.shape[1:]))), obs=y)


def rows(count=1_000_000, width=3):
    """Dask pauses a worker at four fifths of its limit, so the limit is well above the target."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, width))
    y = rng.normal(x.sum(axis=1))
    model = tg.Model.from_numpyro(regression, x, y)
    tg.sample(model, chains=8, draws=500, out=(fit := fresh("fit")))
    with warm_cluster("2GB") as client, peak_memory(client) as peak:
        ((seconds, found),) = timed(lambda: tg.loo(fit, model, out=fresh("loo")), repeats=1)
    solved = np.linalg.solve(np.eye(width) + x.T @ x, x.T).T
    shares = 1 - np.vecdot(x, solved)
    exact = stats.norm.logpdf((y - x @ (y @ solved)) / shares, scale=shares**-0.5).sum()
    note = (
        f"{seconds:.0f} s. The elpd is {found.elpd - exact:+.2f} from the closed form, and p is {found.p:.2f}"
    )
    work = f"`loo` of {count:,} observations and {found.draws:,} draws, whose matrix would take 32 GB"
    yield Row(work, "", f"{peak.workers / 1e6:,.0f} MB a worker", "", "", "1 GB", peak.workers < 1e9, note)
