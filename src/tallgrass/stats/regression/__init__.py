"""Linear regression, classical and Bayesian."""
