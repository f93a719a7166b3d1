"""One model over many data sets: the fits, their independence, and what is stored."""

import json
import os
import warnings
from contextlib import suppress

import dask
import jax
import numpy as np
import pandas as pd
import pytest
import xarray
from mcmc.families import errors, exact_normal, normal_model, simulate_normal
from parts.interrupts import at_write
from scipy import stats

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.mcmc.each import fitting, gathering, groups, sample_each

MODEL = normal_model()


@pytest.fixture(autouse=True)
def compiled_once(monkeypatch):
    """Each call would compile anew, which is most of the time of these tests."""
    of_model = fitting.adapt_for_data

    def adapt_for_data(model):
        family = of_model(model)
        family.key = "normal" if model is MODEL else family.key
        return family

    monkeypatch.setattr(fitting, "adapt_for_data", adapt_for_data)


@pytest.fixture
def fitted(monkeypatch):
    """The keys of the data sets that are fitted."""
    keys, fits = [], fitting.Fitter.fits
    monkeypatch.setattr(
        fitting.Fitter, "fits", lambda self, some: keys.extend(dict(some)) or fits(self, some)
    )
    return keys


def datasets(count, most=16, seed=0):
    rng = np.random.default_rng(seed)
    return [simulate_normal(rng, rng.integers(3, most + 1))[1] for _ in range(count)]


def as_frame(given, names=None):
    """With the groups' rows interleaved, each group's in their order."""
    rows = [
        (at, (names or range(len(given)))[key], y)
        for key, each in enumerate(given)
        for at, y in enumerate(each["y"])
    ]
    return pd.DataFrame(rows, columns=["turn", "unit", "y"]).sort_values(
        "turn", kind="stable", ignore_index=True
    )


def same(one, other):
    pd.testing.assert_frame_equal(one.summary(), other.summary(), check_exact=True)
    xarray.testing.assert_identical(one.to_datatree(), other.to_datatree())


@pytest.mark.slow
def test_errors_are_as_stated_over_unequal_sizes_and_scales():
    given = datasets(1500, 32)
    for scale, each in zip(np.geomspace(1, 1e4, 500), given, strict=False):
        each["y"] *= scale
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        fits = tg.sample_each(MODEL, given)
    z = errors(fits, [exact_normal(each["y"]) for each in given])
    assert fits.converged.mean() >= 0.99
    assert np.abs(z.mean(axis=0)).max() < 0.15
    # The errors of skewed means are widened on purpose.
    assert 0.85 < z.std(axis=0).min() <= z.std(axis=0).max() < 1.1
    assert stats.kstest(z[:, 0], "norm").pvalue > 1e-3
    assert fits.ess_bulk[fits.converged].min() >= 400 and fits.ess_tail[fits.converged].min() >= 200
    # Most stop at once, and those with heavy tails go on.
    assert 0.5 < np.mean(fits.thin == 1) < 1
    assert np.array_equal(fits.padded, [len(each["y"]) not in (16, 32) for each in given])


def test_a_fit_has_the_summary_that_arviz_gives_its_draws():
    import arviz

    fits = tg.sample_each(MODEL, datasets(3))
    own, theirs = fits[1], arviz.summary(fits[1].to_arviz(), round_to="none")
    assert own["mean"].shape == (8, 100) and own.converged and own.names.tolist() == ["mean", "variance"]
    np.testing.assert_allclose(own.mean, theirs["mean"], rtol=1e-6)
    np.testing.assert_allclose(own.ess_bulk, theirs["ess_bulk"], rtol=0.03)
    np.testing.assert_allclose(own.rhat, theirs["r_hat"], atol=1e-3)
    pd.testing.assert_frame_equal(
        fits.summary().loc[1].drop(columns="converged"), own.summary(), check_names=False
    )
    assert (len(fits), list(fits), 3 in fits) == (3, [0, 1, 2], False)
    with pytest.raises(KeyError, match="no data set 3"):
        fits[3]


def test_a_fit_does_not_depend_on_its_neighbours():
    given = dict(zip("abcdefghijklmnopqrstuvwxyz" + "ABCDEFGHIJKLMN", datasets(40), strict=True))
    together = tg.sample_each(MODEL, given | {"twin": given["q"]})
    alone = tg.sample_each(MODEL, {"q": given["q"]})
    assert np.array_equal(alone["q"]["variance"], together["q"]["variance"])
    assert alone["q"].summary().equals(together["q"].summary())
    assert abs(np.corrcoef(np.ravel(together["twin"]["mean"]), np.ravel(alone["q"]["mean"]))[0, 1]) < 0.2
    assert not np.array_equal(tg.sample_each(MODEL, {"q": given["q"]}, seed=1).mean, alone.mean)


def test_bad_data_sets_are_reported_by_key_and_may_be_corrected(tmp_path, fitted):
    good = datasets(40)
    bad = [*good[:5], {"y": [1.0, np.nan]}, {"z": [1.0]}, {}, 7, {"y": ["a", "b"]}, *good[10:]]
    with pytest.warns(tg.ConvergenceWarning, match="5 of 40 fits did not converge"):
        fits = tg.sample_each(MODEL, bad, out=tmp_path / "job")
    said = [
        '"y" is nan in row 1',
        'takes no "z"',
        'has no "y"',
        "not a int",
        "raised TypeError in normal_logp",
    ]
    assert all(text in fits.problems[key][0] for key, text in zip(range(5, 10), said, strict=True))
    assert fits.converged.index[~fits.converged].tolist() == list(fits.problems) == [5, 6, 7, 8, 9]
    assert fits.summary().loc[5]["mean"].isna().all() and not fits[5].converged
    assert np.isnan(fits.to_datatree()["posterior/variance"][5]).all()
    assert str(fits).index("\n  5 ") < str(fits).index("over the fits")
    status = tg.Job(tmp_path / "job").status()
    assert (status.verdict, status.figures) == ("5 of 40 fits flagged", {"fits": 40, "flagged": 5})
    fitted.clear()
    mended = tg.sample_each(MODEL, good, out=tmp_path / "job")
    assert sorted(fitted) == [5, 6, 7, 8, 9]
    assert np.array_equal(mended.mean[10:], fits.mean[10:])
    same(mended, tg.sample_each(MODEL, good))
    with pytest.raises(tg.StoreError, match="Data set 2 has changed"):
        tg.sample_each(MODEL, [*good[:2], good[0], *good[3:]], out=tmp_path / "job")
    with pytest.raises(tg.InputError, match=r'No data set could be fitted.*takes no "z"'):
        tg.sample_each(MODEL, [{"z": [1.0]}])


def test_appended_data_sets_and_damaged_draws_alone_are_fitted(tmp_path, fitted, monkeypatch):
    monkeypatch.setattr(gathering, "_LEAST_CHUNK_BYTES", 8 * 8 * 100 * 4 * 10)
    given, out = datasets(50), tmp_path / "job"
    tg.sample_each(MODEL, given[:35], out=out)
    fitted.clear()
    longer = tg.sample_each(MODEL, given, out=out)
    assert sorted(fitted) == list(range(35, 50))
    same(longer, expected := tg.sample_each(MODEL, given))
    assert not list((out / "_work/steps").glob("fit-*/*"))
    (out / "posterior/mean/c/2/0/0").write_bytes(b"spoilt")
    fitted.clear()
    same(tg.sample_each(MODEL, given, out=out), expected)
    assert sorted(fitted) == list(range(20, 30))


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_bits(tmp_path, two_workers):
    given = datasets(64)
    for number in range(0, 1000, 7):
        with at_write(number) as reached, suppress(KeyboardInterrupt):
            tg.sample_each(MODEL, given, out=tmp_path / "job")
        if not reached:
            break
    same(tg.load(tmp_path / "job"), tg.sample_each(MODEL, given, client=two_workers))


@pytest.mark.slow
def test_hard_fits_get_more_steps_and_more_when_asked(tmp_path, fitted):
    def logp(x, gap):
        return jax.numpy.logaddexp(-((x - gap) ** 2) / 2, -((x + gap / 3) ** 2) / 2)

    model, given = (
        tg.Model.from_jax(logp, {"x": tg.real()}),
        [{"gap": each} for each in (0.0, 4.0, 40.0, 600.0)],
    )
    with pytest.warns(tg.ConvergenceWarning):
        fits = tg.sample_each(model, given, max_draws=400, out=tmp_path / "job")
        assert fits.converged.tolist() == [True, False, False, False]
        assert "2 modes" in " ".join(fits.problems[3])
        fitted.clear()
        fits = tg.sample_each(model, given, max_draws=7000, out=tmp_path / "job")
    assert sorted(fitted) == [1, 2, 3] and fits.converged.tolist() == [True, True, False, False]
    assert fits.thin[0] == 1 < fits.thin[1] and abs(fits.mean[1, 0] - 4 / 3) < 4 * fits.mcse_mean[1, 0]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_groups_of_an_unsorted_table_are_as_the_list(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(groups, "PART_BYTES", 400)
    given, path = datasets(30), tmp_path / f"rows.{suffix}"
    names = [f"unit {at:02}" for at in range(30)]
    frame = as_frame(given, names).assign(note=None)
    frame.to_parquet(path, row_group_size=50) if suffix == "parquet" else frame.to_csv(path, index=False)
    monkeypatch.setattr(groups, "_frames", lambda table, whole=groups._frames: whole(table.replanned(40)))
    monkeypatch.setattr(groups, "_BLOCK_NUMBERS", 1)
    fits = tg.sample_each(MODEL, path, by="UNIT", out=tmp_path / "job")
    same(fits, tg.sample_each(MODEL, dict(zip(names, given, strict=True))))
    assert not list((tmp_path / "job/_work/steps").glob("groups-*/*/rows"))


def test_a_tables_gaps_and_filters_are_accounted_for():
    frame = as_frame(given := datasets(4))
    frame.loc[0, "y"] = np.nan
    with pytest.warns(tg.ConvergenceWarning, match='Data set 0: "y" is nan in row 0.*missing="drop"'):
        assert tg.sample_each(MODEL, frame, by="unit").converged.tolist() == [False, True, True, True]
    frame.loc[1, "unit"] = np.nan
    with pytest.raises(tg.InputError, match=r'row 2, column "unit": the value is missing'):
        tg.sample_each(MODEL, frame, by="unit")
    fits = tg.sample_each(MODEL, frame, by="unit", missing="drop", where="not (unit == 3)")
    assert (list(fits), fits.dropped + fits.filtered) == ([0, 1, 2], len(given[3]["y"]) + 2)
    assert np.array_equal(fits.mean[0], tg.sample_each(MODEL, [{"y": given[0]["y"][1:]}]).mean[0])


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        (as_frame(datasets(2)), {}, "name their column"),
        ([], {}, "at least one"),
        ({(1, 2): {"y": [1.0]}}, {}, "all text, or all whole"),
        (as_frame(datasets(2)), {"by": "units"}, 'Did you mean "unit"'),
        (as_frame(datasets(2)).rename(columns={"y": "z"}), {"by": "unit"}, 'no column "y"'),
        (
            as_frame(datasets(2)).assign(y="a"),
            {"by": "unit"},
            "row 0, column \"y\": 'a' is not a real number",
        ),
        (as_frame(datasets(2)).assign(unit=2.0**60), {"by": "unit"}, "too long to tell apart"),
        (datasets(1), {"ess": 0}, "ess must be"),
        (datasets(1), {"max_draws": 10}, "Raise max_draws"),
        (datasets(1), {"var_names": ["mu"]}, 'no variable "mu"'),
    ],
)
def test_mistakes_are_named(data, options, said):
    with pytest.raises(tg.InputError, match=said):
        tg.sample_each(MODEL, data, **options)


def test_a_bad_cell_far_down_a_text_file_is_named(tmp_path):
    (path := tmp_path / "units.csv").write_text("unit,y\n" + "1,0.5\n" * 300_000 + "2,about 3\n")
    with pytest.raises(tg.InputError, match=r'line 300,?002, column "y": "about 3" is not a number'):
        tg.sample_each(normal_model(), path, by="unit")


def test_results_are_stored_exported_and_reported(tmp_path):
    out, given = tmp_path / "job", {"<b>north</b>": datasets(1)[0], "south": datasets(2)[1]}
    fits = tg.sample_each(MODEL, given, out=out)
    tree = xarray.open_datatree(out, engine="zarr", consolidated=False)
    assert tree["posterior/variance"].dims == ("dataset", "chain", "draw")
    assert np.array_equal(tree["posterior"].sel(dataset="south")["variance"], fits["south"]["variance"])
    tg.export(out, tmp_path / "fits.parquet")
    assert (
        pd.read_parquet(tmp_path / "fits.parquet").set_index(["dataset", "parameter"]).equals(fits.summary())
    )
    tg.report(out, output=tmp_path / "fits.html")
    page = (tmp_path / "fits.html").read_text()
    assert "worst fits" in page and "<b>north" not in page and "Converged." in page
    assert json.loads(json.dumps(fits.to_dict()))["converged"] == [True, True]

    bare = tg.sample_each(MODEL, given, keep_draws=False, out=tmp_path / "bare")
    assert bare.summary().equals(fits.summary()) and not (tmp_path / "bare/posterior").exists()
    assert bare["south"].summary().equals(fits["south"].summary()) and "variance" in str(bare["south"])
    with pytest.raises(tg.StoreError, match="keep_draws=True"):
        bare["south"]["mean"]


def test_a_data_set_that_kills_its_worker_costs_the_others_nothing(monkeypatch):
    from tallgrass.cluster.local import local_cluster

    def logp(x, y):
        if y[0] == 13:
            os._exit(1)
        return -((x - y) ** 2).sum(axis=1) / 2

    monkeypatch.setattr(sample_each, "blocks_of", lambda positions, *_: [positions])
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_cluster(workers=1) as client,
        pytest.warns(tg.ConvergenceWarning, match="died"),
    ):
        fits = tg.sample_each(tg.Model(logp, 1), [{"y": [12.0]}, {"y": [13.0]}], ess=100, client=client)
    assert fits.converged.tolist() == [True, False]


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    code = tmp_path / "model.py"
    code.write_text(
        "import tallgrass as tg\n"
        "model = tg.Model(lambda x, y: -((x - y) ** 2).sum(axis=1) / 2, 1)\n"
        "datasets = [{'y': [4.0]}]\n"
    )
    (tmp_path / "rows.csv").write_text("Site;Y\na;1,0\nb;9,0\na;3,0\nc;0,0\n")
    for words, means in (
        ([tmp_path / "rows.csv", "--by", "site", "--where", "y > 0"], [2, 9]),
        ([code], [4]),
    ):
        assert main(["sample-each", *map(str, [code, *words]), "--json", "--workers", "1"]) == 0
        np.testing.assert_allclose(np.ravel(json.loads(capsys.readouterr().out)["mean"]), means, atol=0.2)


@pytest.mark.parametrize(
    ("written", "keys"),
    [
        (["10", "9"], [9, 10]),
        (["2.0", "1.5"], [1.5, 2.0]),
        (["007", "7"], ["007", "7"]),
        (["1.10", "1.1"], ["1.1", "1.10"]),
    ],
)
def test_a_text_files_keys_are_numbers_only_where_nothing_is_lost(tmp_path, written, keys):
    (tmp_path / "rows.csv").write_text(
        "unit,y\n" + "".join(f"{key},{50.5 * at}\n" for at, key in enumerate(written))
    )
    fits = tg.sample_each(MODEL, tmp_path / "rows.csv", by="unit", where="unit > 0")
    assert list(fits) == keys and fits[keys[0] if keys[0] != "007" else "7"].mean[0] > 20


def test_frames_give_the_columns_that_the_model_takes():
    frame = as_frame(given := datasets(2))
    same(
        tg.sample_each(MODEL, dict(list(frame.astype({"y": object}).groupby("unit")))),
        tg.sample_each(MODEL, given),
    )
