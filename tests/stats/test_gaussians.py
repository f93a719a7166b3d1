import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from linalg.matrices import digits, record_passes
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import datasets
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.mixture import GaussianMixture

import tallgrass as tg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4)) @ RNG.normal(size=(4, 4)) + [1, 2, 3, 1e3]
MEAN, COV = X.mean(axis=0), np.cov(X.T)
FRAME = pd.DataFrame(X[:25, :3], columns=["a", "b", "y"])


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [("full", COV), ("diagonal", np.diag(np.diag(COV))), ("isotropic", np.trace(COV) / 4 * np.eye(4))],
)
def test_a_fit_agrees_with_numpy_and_scipy(kind, wanted, tmp_path):
    tg.fit_gaussian(tg.read(X).replanned(70), kind, ddof=1, out=tmp_path / "job")
    fit, peer = tg.load(tmp_path / "job"), stats.multivariate_normal(MEAN, wanted)
    assert isinstance(fit, tg.Gaussian)
    assert_allclose(fit.cov, wanted, atol=1e-11)
    assert_allclose(tg.fit_gaussian(X, kind).cov, wanted * 399 / 400, atol=1e-11)
    assert_allclose(fit.logpdf(X), peer.logpdf(X))
    assert_allclose([fit.log_likelihood, fit.logpdf(X[0])], [peer.logpdf(X).sum(), peer.logpdf(X[0])])
    assert_allclose(fit.mahalanobis(X) ** 2, ((X - MEAN) @ np.linalg.inv(wanted) * (X - MEAN)).sum(axis=1))
    variances, axes = fit.principal_axes()
    assert_allclose(axes * variances @ axes.T, wanted, atol=1e-11)
    assert_allclose(np.cov(fit.sample(100_000).T), wanted, atol=0.02 * wanted.max())


@pytest.mark.parametrize("name", ["NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"])
def test_nist_means_and_deviations(name, reference_data):
    certified = json.loads((reference_data / "nist/certified.json").read_text())["univariate"][name]
    values = np.loadtxt(reference_data / f"nist/{name}.dat", skiprows=certified["data_first_line"] - 1)
    fit = tg.fit_gaussian(tg.read(values).replanned(97), ddof=1)
    assert digits(fit.mean[0], certified["mean"]) > 14.5
    assert digits(fit.cov[0, 0] ** 0.5, certified["sd"]) > {"NumAcc3": 9.4, "NumAcc4": 8.2}.get(name, 14.5)


def test_marginals_conditionals_and_the_linear_model_follow_their_closed_forms():
    g = tg.Gaussian(MEAN, COV)
    assert_allclose(g.marginal([2, 0]).cov, COV[np.ix_([2, 0], [2, 0])])
    given, gain = g.condition({2: 1.0, 3: 999.0}), COV[:2, 2:] @ np.linalg.inv(COV[2:, 2:])
    assert_allclose(given.mean, MEAN[:2] + gain @ ([1, 999] - MEAN[2:]))
    assert_allclose(given.cov, COV[:2, :2] - gain @ COV[2:, :2])
    a, b, noise, y = X[:2] - MEAN, np.array([1.0, 2]), np.array([[2, 0.5], [0.5, 1]]), np.array([3.0, 4])
    assert_allclose(g.linear(a, b, noise).cov, a @ COV @ a.T + noise)
    after = g.posterior(y, a, b, noise)
    assert_allclose(after.cov, np.linalg.inv(np.linalg.inv(COV) + a.T @ np.linalg.solve(noise, a)))
    assert_allclose(
        after.mean, after.cov @ (np.linalg.solve(COV, MEAN) + a.T @ np.linalg.solve(noise, y - b))
    )


def test_a_singular_gaussian_lives_on_its_support():
    flat = np.column_stack([X[:, :2], X[:, 0] - X[:, 1], np.full(400, 0.1)])
    fit = tg.fit_gaussian(tg.read(flat).replanned(70))
    for g in (fit, tg.Gaussian(fit.mean, fit.cov)):
        assert g.rank == 2
        assert_allclose(g.logpdf(flat), stats.multivariate_normal(g.mean, g.cov, True).logpdf(flat))
        assert g.logpdf(flat[0] + [0, 0, 0.01, 0]) == -np.inf
        assert_allclose(g.condition({0: 3, 1: 1}).sample(2), [[2, 0.1]] * 2)
        with pytest.raises(tg.InputError, match="support"):
            g.condition({3: 0.2})
    assert tg.Gaussian([0, 0], [1e-20, 1e20]).logpdf([0, 0]) == pytest.approx(-np.log(2 * np.pi))


@pytest.mark.parametrize("cov", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], np.eye(3), [[np.nan, 0], [0, 1]]])
def test_what_is_not_a_covariance_is_refused(cov):
    with pytest.raises(tg.InputError):
        tg.Gaussian([0, 0], cov)


def test_the_normal_inverse_wishart_posterior_obeys_bayes_rule():
    prior = {"mean": np.zeros(2), "kappa": 2.0, "dof": 5.0, "scale": np.eye(2)}
    fit = tg.fit_gaussian(X[:9, :2], prior=prior)

    def density(law, mean, cov):
        centre, kappa, dof, scale = law
        return stats.invwishart(dof, scale).logpdf(cov) + stats.multivariate_normal(
            centre, cov / kappa
        ).logpdf(mean)

    def evidence(law, after, rows, mean, cov):
        likelihood = np.sum(stats.multivariate_normal(mean, cov).logpdf(rows))
        return likelihood + density(law, mean, cov) - density(after, mean, cov)

    points = [(fit.mean, fit.cov), (np.ones(2), 3 * np.eye(2))]
    assert_allclose(*(evidence(prior.values(), fit.parameters, X[:9, :2], *point) for point in points))
    assert all(
        density(fit.parameters, *points[0]) > density(fit.parameters, fit.mean, fit.cov * by)
        for by in (0.99, 1.01)
    )
    later = tg.fit_gaussian(X[:10, :2], prior=prior).parameters
    assert_allclose(fit.predictive().logpdf(X[9, :2]), evidence(fit.parameters, later, X[9, :2], *points[1]))


def test_the_flat_posterior_of_a_regression_is_the_classical_one():
    post, peer = tg.bayes_regress(FRAME, "y ~ a + b"), smf.ols("y ~ a + b", FRAME).fit()
    assert post.log_evidence is None
    assert_allclose([post.mean, post.map], [peer.params] * 2)
    assert_allclose(post.cov, peer.cov_params() * 22 / 20)
    assert_allclose(post.predict(FRAME).interval(), peer.get_prediction(FRAME).conf_int(obs=True))


def test_the_conjugate_posterior_has_its_evidence_and_agrees_with_sampling():
    centre, design = np.array([1.0, 0, 0.5]), np.column_stack([np.ones(25), X[:25, :2]])
    post = tg.bayes_regress(FRAME, "y ~ a + b", {"mean": centre, "cov": 0.1, "shape": 3, "scale": 2})
    marginal = stats.multivariate_t(design @ centre, 2 / 3 * (np.eye(25) + 0.1 * design @ design.T), df=6)
    assert post.log_evidence == pytest.approx(marginal.logpdf(FRAME.y))

    def logp(coef, variance):
        squares = ((coef @ design.T - X[:25, 2]) ** 2).sum(axis=1) + ((coef - centre) ** 2).sum(axis=1) / 0.1
        return -(squares / 2 + 2) / variance - (28 / 2 + 4) * np.log(variance)

    samples = tg.sample(
        tg.Model(logp, {"coef": tg.real(3), "variance": tg.positive()}), chains=256, draws=200
    )
    assert (np.abs(samples.mean[:3] - post.mean) < 4 * samples.mcse_mean[:3]).all()
    assert_allclose(samples.sd[:3], post.sd, rtol=0.03)


REAL = {"iris": datasets.load_iris().data, "wine": datasets.load_wine().data}


@pytest.mark.parametrize(("name", "k"), [("iris", 1), ("wine", 2), ("wine", 4)])
def test_latent_models_reach_scikit_learns_likelihood_in_one_pass(name, k, monkeypatch):
    data, passes = REAL[name], record_passes(monkeypatch)
    for operation, peer in [(tg.ppca, PCA(k)), (tg.factor_analysis, FactorAnalysis(k, svd_method="lapack"))]:
        fit = operation(data, k)
        cov = fit.loadings @ fit.loadings.T + np.eye(data.shape[1]) * fit.noise_variance
        assert fit.log_likelihood == pytest.approx(tg.Gaussian(fit.mean, cov).logpdf(data).sum().compute())
        assert fit.converged
        assert fit.log_likelihood >= peer.fit(data).score(data) * len(data) - 1e-6
        assert_allclose(
            fit.transform(data), (data - fit.mean) @ np.linalg.solve(cov, fit.loadings), atol=1e-6
        )
    assert passes == ["summarize"] * 2


@pytest.mark.parametrize(
    ("kind", "theirs"), [("full", "full"), ("diagonal", "diag"), ("isotropic", "spherical")]
)
@pytest.mark.parametrize("name", REAL)
def test_mixtures_reach_scikit_learns_likelihood(name, kind, theirs):
    data = REAL[name]
    fit, peer = (
        tg.mixture(tg.read(data).replanned(40), 3, kind),
        GaussianMixture(3, covariance_type=theirs, random_state=0).fit(data),
    )
    parts = np.array(
        [
            w * stats.multivariate_normal(m, c, True).pdf(data)
            for w, m, c in zip(fit.weights, fit.means, fit.covariances, strict=True)
        ]
    )
    assert fit.log_likelihood == pytest.approx(np.log(parts.sum(axis=0)).sum())
    assert fit.log_likelihood >= peer.score(data) * len(data) - 1e-6
    assert fit.bic + 2 * fit.log_likelihood == pytest.approx(
        peer.bic(data) + 2 * peer.score(data) * len(data)
    )
    assert_array_equal(fit.predict(data), parts.argmax(axis=0))


def test_a_mixture_is_carried_on_to_the_same_bits_and_its_collapse_is_named(tmp_path):
    data = np.random.default_rng(0).normal(size=(30_000, 2)) + np.repeat([[0, 0], [2.5, 0]], 15_000, axis=0)
    with pytest.warns(tg.ConvergenceWarning, match="Raise max_iter"):
        tg.mixture(data, 2, max_iter=1, out=tmp_path / "job")
    assert tg.mixture(data, 2, out=tmp_path / "job").to_dict() == tg.mixture(data, 2).to_dict()
    with pytest.warns(tg.ConvergenceWarning, match="collapsed"):
        assert np.isfinite(tg.mixture(np.vstack([data[:200], np.full((50, 2), 9.0)]), 2).log_likelihood)
