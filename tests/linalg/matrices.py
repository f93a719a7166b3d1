"""Test matrices with known answers, and a count of the passes that an algorithm takes."""

import json

import numpy as np

import tallgrass as tg
from tallgrass.engine.run import Run

NIST_SETS = [
    "Filip",
    "Longley",
    "NoInt1",
    "NoInt2",
    "Norris",
    "Pontius",
    *(f"Wampler{i}" for i in range(1, 6)),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_singular_values(values, rows, columns=None, seed=0):
    left = np.linalg.qr(normal(rows, len(values), seed=seed)).Q
    right = np.linalg.qr(normal(columns or len(values), len(values), seed=seed + 1)).Q
    return left * values @ right.T


def in_blocks(data, rows, **options):
    return tg.read(data, **options).replanned(rows)


def assert_orthonormal(columns, atol=1e-13):
    columns = np.asarray(columns)
    np.testing.assert_allclose(columns.T @ columns, np.eye(columns.shape[1]), rtol=0, atol=atol)


def record_passes(monkeypatch):
    """The list to which the name of each pass over a table is added from now on."""
    names, fold = [], Run.fold

    def recording(self, name, *arguments):
        names.append(name)
        return fold(self, name, *arguments)

    monkeypatch.setattr(Run, "fold", recording)
    return names


def nist_problem(reference_data, name):
    """The design matrix, with its column of ones where it has one, the response, and the certified values."""
    certified = json.loads((reference_data / "nist" / "certified.json").read_text())["regression"][name]
    data = np.loadtxt(reference_data / "nist" / f"{name}.dat", skiprows=certified["data_first_line"] - 1)
    columns = [np.ones((len(data), 1))] * certified["intercept"]
    columns += [data[:, 1:] ** power for power in range(1, certified["degree"] + 1)]
    return np.hstack(columns), data[:, 0], certified


def digits(values, certified):
    """The correct digits of the worst value, up to the 15 that are certified."""
    exact = np.array(certified, dtype=float)
    return -np.log10(max(np.max(np.abs(values - exact) / np.abs(exact)), 1e-15))
