"""Regressions of a few rows, whose noise scale makes a funnel, against quadrature."""

import warnings

import numpy as np
from harness import Row
from mcmc.funnels import SMALL_REGRESSION, as_model, find_truth, simulate

import tallgrass as tg


def judge(work, datasets, converged, estimates):
    """`estimates` has the scale's mean, its MCSE, its q95 and that's MCSE, for each data set."""
    truth = np.array([find_truth(**each) for each in datasets])
    errors = ((estimates[:, ::2] - truth) / estimates[:, 1::2])[converged]
    is_stated, beyond = np.isfinite(estimates[converged, 1]), (np.abs(errors) > 4).any(axis=1)
    note = (
        f"{(errors < -4).any(axis=1).sum()} low and {(errors > 4).any(axis=1).sum()} high. Median errors of "
        f"{np.median(errors[is_stated, 0]):+.2f} MCSE in the mean and {np.median(errors[:, 1]):+.2f} in q95. "
        f"{(~is_stated).sum()} means have no MCSE, for their heavy tails"
    )
    ours = f"{converged.mean():.1%} converge, and {beyond.mean():.2%} of those are beyond 4 MCSE"
    return Row(
        work, "quadrature", ours, "", "", "90%; 0.5%", converged.mean() >= 0.9 and beyond.mean() < 0.005, note
    )


def each_rows(count=1000):
    datasets = [simulate(seed) for seed in range(count)]
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        fits = tg.sample_each(SMALL_REGRESSION, datasets, keep_draws=False)
    estimates = np.column_stack([each[:, 2] for each in (fits.mean, fits.mcse_mean, fits.q95, fits.mcse_q95)])
    work = f"`sample_each`, {count:,} regressions of 3 to 6 rows, with noise from 0.001 to 1"
    yield judge(work, datasets, fits.converged.to_numpy(), estimates)


def single_rows(count=50):
    datasets = [simulate(seed) for seed in range(count)]
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        runs = [tg.sample(as_model(**each), ess=1000) for each in datasets]
    estimates = np.array([[run.mean[2], run.mcse_mean[2], run.q95[2], run.mcse_q95[2]] for run in runs])
    yield judge(f"`sample`, {count} of them", datasets, np.array([run.converged for run in runs]), estimates)


def rows():
    yield from each_rows()
    yield from single_rows()
