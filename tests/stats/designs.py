"""Seeded, unbalanced designs for mixed models."""

import numpy as np
import pandas as pd


def make_design(seed=0, rows=400, workers=40, firms=12):
    """Worker 0 has one row. `island` is a firm that only half of the workers can have."""
    rng = np.random.default_rng(seed)
    shares = rng.gamma(1.5, size=workers - 1)
    worker = np.append(0, 1 + rng.choice(workers - 1, rows - 1, p=shares / shares.sum()))
    firm, (x, z, t) = rng.integers(firms, size=rows), rng.normal(size=(3, rows))
    kind, weight = rng.integers(3, size=rows), rng.uniform(0.3, 3, rows)
    island, plant = firm // 2 + firms * (worker % 2), rng.integers(3, size=rows)
    own = rng.normal(size=(workers, 2)) @ [[1, 0.3], [0, 0.6]]
    y = 2 + x - z / 2 + own[worker, 0] + own[worker, 1] * x + t + rng.normal(size=rows) / weight**0.5
    y += rng.normal(size=firms)[firm] + 0.7 * rng.normal(size=firms)[firm] * z
    y += rng.normal(size=(firms, 3))[firm, plant] + rng.normal(size=2 * firms)[island]
    y += 0.8 * rng.normal(size=(workers, 3))[worker, kind]
    columns = {
        "y": y,
        "x": x,
        "z": z,
        "t": t,
        "w": weight,
        "large": 1e4 * x,
        "plant": plant,
        "island": island,
    }
    names = np.array([f"firm {at}" for at in range(firms)])
    return pd.DataFrame(columns | {"worker": worker, "firm": names[firm], "kind": np.array([*"pqr"])[kind]})


def simulate_groups(seed):
    """Ten groups of 3 to 30 rows, and a predictor of the groups whose slope is 1."""
    rng = np.random.default_rng(seed)
    group, x = np.repeat(np.arange(10), rng.integers(3, 31, 10)), rng.normal(size=10)
    y = (x + 0.7 * rng.normal(size=10))[group] + rng.normal(size=len(group))
    return pd.DataFrame({"y": y, "x": x[group], "group": group})
