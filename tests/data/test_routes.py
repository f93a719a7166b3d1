"""One table gives the same rows, levels and fit, in whatever form it comes."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import tallgrass as tg

IDS = [
    ["007", "7", "07", "70"],
    ["1.1", "1.10", "2", "1.2"],
    ["Zoë", "Zoe\u0308", "O'Neil, Inc.", 'a "b"\nc', " pad", "#1"],
    ["1e3", "1000", "1E3"],
    [str(2**63 + at) for at in range(3)],
    [3, 10, -2],
    [0.5, 2.25, 10.0],
]
ZONES = [None, "UTC", "America/New_York", "Asia/Kathmandu"]
ROWS = 120


def make_frame(rng):
    times = pd.to_datetime(
        ["2024-03-09", "2024-03-10 12:30", "2024-11-03 23:59:59.25", "2038-07-01"], format="ISO8601"
    )
    frame = pd.DataFrame(
        {
            "row": np.arange(ROWS),
            "id": rng.choice(IDS[rng.integers(len(IDS))], ROWS),
            "firm": rng.choice(IDS[rng.integers(len(IDS))], ROWS),
            "time": times.tz_localize(ZONES[rng.integers(len(ZONES))])[rng.integers(4, size=ROWS)],
            "x": rng.normal(size=ROWS),
            "y": rng.normal(size=ROWS),
        }
    )
    return frame.assign(**{name: frame[name].mask(rng.random(ROWS) < 0.05) for name in ("id", "time", "x")})


def write_routes(frame, folder):
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_csv(folder / "t.tsv.gz", index=False, sep="\t", na_rep="NA", lineterminator="\r\n")
    frame.to_feather(folder / "t.arrow")
    (folder / "parts").mkdir()
    for at, unit in enumerate(["ns", "us", "ms"]):
        part = frame[at * ROWS // 3 : (at + 1) * ROWS // 3]
        part.assign(time=part.time.dt.as_unit(unit)).to_parquet(
            folder / f"parts/{at}.parquet", row_group_size=9
        )
    paths = [folder / name for name in ("t.csv", "t.tsv.gz", "t.arrow", "parts")]
    stores = [
        tg.ingest(each, folder / f"store {at}", missing="drop")
        for at, each in enumerate([frame, *paths[::3]])
    ]
    return [*paths, *stores, pa.Table.from_pandas(frame), dd.from_pandas(frame, 3)]


def observe(source):
    table = tg.read(source).where("hour(time) < 13 or time >= '2030-01-01' or row < 60").where("not isna(id)")
    fit = tg.regress(table, "y ~ x + C(id) + C(time) | firm", missing="drop", cov="cluster", groups="firm")
    rows = np.asarray(tg.read(table, ["row", "x"], "drop"))[:, 0].tolist()
    return (rows, fit.nobs, fit.names, list(map(str, fit.effects["firm"].index))), [fit.coef, fit.stderr]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 24))]
)
def test_every_route_gives_the_same_rows_levels_and_fit(seed, tmp_path, small_parts):
    frame = make_frame(np.random.default_rng(seed))
    wanted, numbers = observe(frame)
    is_late = frame.time.dt.year >= 2030
    passes = (frame.time.dt.hour < 13) | is_late | (frame.row < 60)
    assert wanted[0] == frame.row[passes & frame.x.notna() & frame.id.notna()].tolist()
    for source in write_routes(frame, tmp_path):
        found, its_numbers = observe(source)
        assert found == wanted, source
        assert_allclose(its_numbers, numbers, rtol=1e-7, err_msg=str(source))
