"""Where each public name is declared, so that one can be found without importing them all."""

from typing import NamedTuple


class Entry(NamedTuple):
    """`about` is its line in the list of commands. An operation without a `command` is for Python only."""

    module: str
    command: str | None = None
    about: str = ""


OPERATIONS = {
    "ingest": Entry("batch.ingest", "ingest", "Parse data once, into a store that is read at full speed."),
    "describe": Entry("stats.describe", "describe", "The count, mean, spread and range of each column."),
    "apply": Entry("output.apply", "apply", "Write a model's scores or predictions for other files."),
    "fold": Entry("batch.fold"),
    "map": Entry("batch.map"),
    "lstsq": Entry("linalg.lstsq", "lstsq", "Least squares."),
    "qr": Entry("linalg.qr", "qr", "The QR factorisation."),
    "pinv": Entry("linalg.qr", "pinv", "The pseudoinverse."),
    "svd": Entry("linalg.svd", "svd", "Singular values and vectors."),
    "pca": Entry("linalg.pca", "pca", "The principal components of the rows."),
    "project": Entry("linalg.project", "project", "Random projection to fewer dimensions."),
    "power_iteration": Entry("linalg.power", "power", "The largest eigenvalues, and their vectors."),
    "regress": Entry(
        "stats.regression.regress", "regress", "Linear regression, with effects or instruments."
    ),
    "glm": Entry("stats.regression.regress", "glm", "Logistic, probit, Poisson or gamma regression."),
    "mixed": Entry("stats.mixed.mixed", "mixed", "A linear mixed model, with random intercepts and slopes."),
    "lasso": Entry("stats.lasso.lasso", "lasso", "The lasso or the elastic net, with cross-validation."),
    "scan": Entry("stats.scan", "scan", "A regression on each column, given covariates."),
    "bayes_regress": Entry("stats.regression.bayes", "bayes-regress", "Bayesian linear regression."),
    "fit_gaussian": Entry("stats.gaussian.fit_gaussian", "fit-gaussian", "A mean and a covariance."),
    "ppca": Entry("stats.gaussian.latent", "ppca", "Probabilistic PCA."),
    "factor_analysis": Entry("stats.gaussian.latent", "factor-analysis", "Factor analysis."),
    "mixture": Entry("stats.gaussian.mixture", "mixture", "A mixture of Gaussians."),
    "pagerank": Entry("graphs.ranking", "pagerank", "Rank the nodes of a graph."),
    "hits": Entry("graphs.ranking", "hits", "Score the nodes of a graph as hubs and authorities."),
    "communities": Entry("graphs.communities", "communities", "Divide a graph into communities."),
    "analyse_chain": Entry("markov.analyse_chain", "markov", "Analyse a finite Markov chain."),
    "sample": Entry("mcmc.sample", "sample", "Draw from a model's posterior."),
    "sample_each": Entry("mcmc.each.sample_each", "sample-each", "Fit one model to each of many data sets."),
    "calibrate": Entry("mcmc.each.calibrate", "calibrate", "Check a model on data from known parameters."),
    "loo": Entry("mcmc.loo", "loo", "How well a sampled model predicts, by leave-one-out."),
    "run_chains": Entry("mcmc.own_kernel", "run-chains", "Run many chains of your own kernel."),
    "gibbs": Entry("mcmc.gibbs", "gibbs", "Gibbs sampling on a finite space."),
    "sample_glm": Entry("mcmc.glm.sample", "sample-glm", "The posterior of a generalised linear model."),
}


_HOMES = {
    "errors": "ConvergenceWarning InputError InputWarning JobError ResumeWarning StoreError TallgrassError",
    "cluster.local": "local_cluster",
    "data.read": "read",
    "data.table": "Table",
    "engine.users.operation": "operation",
    "engine.users.run": "Run",
    "api.loading": "export jobs load report",
    "api.jobs": "Job submit",
    "stats.gaussian.distribution": "Gaussian",
    "graphs.graph": "read_graph",
    "markov.chain": "MarkovChain",
    "mcmc.model": "Model",
    "mcmc.constraints": "integer interval ordered positive real simplex",
}
OTHER_NAMES = {name: module for module, names in _HOMES.items() for name in names.split()}
