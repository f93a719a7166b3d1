"""The examples that go from file to file, each beside the usual tool."""

import runpy
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg
from tallgrass.demo.tour import flights_file

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name):
        assert len((EXAMPLES / name).read_text().splitlines()) < 15
        return runpy.run_path(EXAMPLES / name)

    return run


def assert_same_axes(ours, theirs, tolerance):
    """Columns, whatever their signs."""
    signs = np.sign(np.nansum(ours * theirs, axis=0))
    assert_allclose(ours * signs, theirs, atol=tolerance * np.nanmax(np.abs(theirs)))


def test_single_cell_counts_match_scanpy(run):
    import scanpy as sc

    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(size=(900, 6)) * np.linspace(0.6, 0.3, 6) @ rng.normal(size=(6, 2600)) - 2)
    counts = sparse.csr_matrix(rng.poisson(rates * rng.uniform(0.1, 2, (900, 1))).astype(np.float32))
    obs = pd.DataFrame(
        {"n_genes": counts.getnnz(1), "pct_mito": rng.uniform(0, 25, 900)}, [f"c{at}" for at in range(900)]
    )
    adata = anndata.AnnData(counts, obs, pd.DataFrame(index=[f"g{at}" for at in range(2600)]))
    adata.write_h5ad("cells.h5ad")
    found = run("single_cell.py")

    kept = ((obs.n_genes >= 200) & (obs.pct_mito < 20)).to_numpy()
    peer = adata[kept].copy()
    sc.pp.normalize_total(peer, target_sum=1e4)
    sc.pp.log1p(peer)
    genes = np.sort(np.argsort(-peer.X.toarray().var(axis=0, dtype=float))[:2000])
    peer = peer[:, genes].copy()
    peer.X = peer.X.toarray().astype(float)
    sc.pp.scale(peer)
    sc.pp.pca(peer, 50, dtype="float64")
    ours = found["adata"]
    assert found["fit"].filtered == (~kept).sum() > 200
    assert_allclose(ours.uns["pca"]["variance"], peer.uns["pca"]["variance"], rtol=1e-5)
    assert_allclose(ours.uns["pca"]["variance_ratio"], peer.uns["pca"]["variance_ratio"], rtol=1e-5)
    assert_same_axes(ours.obsm["X_pca"][kept, :6], peer.obsm["X_pca"][:, :6], 1e-4)
    assert_same_axes(ours.varm["PCs"][genes, :6], peer.varm["PCs"][:, :6], 1e-4)
    assert np.isnan(ours.obsm["X_pca"][~kept]).all()
    assert not np.delete(ours.varm["PCs"], genes, axis=0).any()

    tg.export("runs/cells", "copy.h5ad")
    copy = anndata.read_h5ad("copy.h5ad")
    assert_array_equal(copy.obsm["X_pca"], ours.obsm["X_pca"])
    assert_array_equal(copy.varm["PCs"], ours.varm["PCs"])
    assert_array_equal(copy.uns["pca"]["variance"], ours.uns["pca"]["variance"])
    assert (counts != copy.X).nnz == 0
    assert "X_pca" not in anndata.read_h5ad("cells.h5ad").obsm


def test_eofs_of_monthly_files_match_the_eofs_package(run):
    from eofs.xarray import Eof

    rng = np.random.default_rng(0)
    values = (
        rng.normal(size=(36, 3)) * [5, 3, 2] @ rng.normal(size=(3, 96)) + rng.normal(size=(36, 96))
    ).reshape(36, 8, 12)
    values[:, rng.random((8, 12)) < 0.3] = np.nan
    coords = {
        "time": pd.date_range("2001", periods=36, freq="MS"),
        "lat": np.linspace(70, -70, 8),
        "lon": np.arange(12) * 30.0,
    }
    field = xr.DataArray(values + 288, coords, name="sst")
    field.lat.attrs["units"] = "degrees_north"
    Path("sst").mkdir()
    for at in range(36):
        field[at : at + 1].to_netcdf(f"sst/{at}.nc")
    ours = run("ocean_patterns.py")["eofs"]

    peer = Eof(field, weights=np.sqrt(np.cos(np.deg2rad(field.lat.values)))[:, None])
    maps = peer.eofs(neofs=3)
    assert ours.components.dims == ("component", "lat", "lon")
    assert_same_axes(ours.components.values.reshape(3, -1).T, maps.values.reshape(3, -1).T, 1e-10)
    assert_same_axes(ours.scores.values, peer.pcs(npcs=3).values, 1e-10)
    assert_allclose(ours.explained_variance_ratio, peer.varianceFraction(3))
    for name in coords:
        assert_array_equal(ours[name], field[name])
    with xr.open_dataset("eofs.nc") as stored:
        xr.testing.assert_equal(stored, ours)
        assert stored.lat.units == "degrees_north"


def test_whitened_embeddings_match_scikit_learn(run):
    from sklearn.decomposition import PCA

    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(2000, 32)) * np.geomspace(9, 1, 32) + 3).astype(np.float32)
    for at, name in enumerate(["train/0", "train/1", "new/0", "new/1"]):
        Path(name).parent.mkdir(exist_ok=True)
        ids = 2**60 + np.arange(500 * at, 500 * at + 500)
        embedding = pa.array(list(rows[500 * at :][:500]), pa.list_(pa.float32()))
        pq.write_table(
            pa.table({"id": ids, "lang": ["en", "fr"] * 250, "embedding": embedding}), f"{name}.parquet"
        )
    run("embeddings.py")

    scores = pq.read_table("scores.parquet")
    assert scores["id"].to_pylist() == list(range(2**60 + 1000, 2**60 + 2000))
    assert scores["lang"].to_pylist() == ["en", "fr"] * 500
    assert scores["scores"].type.value_type == pa.float32()
    peer = PCA(16, whiten=True, svd_solver="full").fit(rows[:1000].astype(float))
    assert_allclose(scores["scores"].to_pylist(), peer.transform(rows[1000:]), atol=1e-5)


def test_flight_delays_match_statsmodels(run):
    import statsmodels.formula.api as smf

    frame = pd.read_csv(flights_file())
    frame.to_csv("flights.csv", index=False, na_rep="NA")
    found = run("flight_delays.py")

    frame["speed"] = frame.distance / frame.air_time * 60
    spring = frame.query("month <= 6 and origin in ['JFK', 'LGA']")
    peer, fit = smf.ols("arr_delay ~ dep_delay + speed + origin", spring).fit(), found["fit"]
    assert_allclose(fit.coef, peer.params[fit.names], rtol=1e-9)
    assert (fit.filtered, fit.dropped) == (len(frame) - len(spring), len(spring) - peer.nobs)
    wanted = peer.predict(frame[frame.origin != "EWR"]).reindex(frame.index)
    assert_allclose(found["joined"].prediction, wanted, atol=1e-8)


def test_each_aircraft_gets_the_fit_of_its_own_flights(tmp_path, monkeypatch):
    frame = pd.read_csv(flights_file())
    rows = frame.groupby("tailnum").tailnum.transform("size")
    frame = frame[frame.tailnum.isna() | (rows.between(10, 16) & (frame.tailnum < "N3"))]
    monkeypatch.chdir(tmp_path)
    frame.to_csv("flights.csv", index=False, na_rep="NA")
    fits = runpy.run_path(str(EXAMPLES / "aircraft.py"))["fits"]

    whole = frame.dropna(subset=["tailnum", "arr_delay"])
    assert list(fits) == sorted(set(whole.tailnum)) and fits.dropped == len(frame) - len(whole)
    assert fits.converged.all()
    # The posterior of one of them, on a grid.
    own = whole[whole.tailnum == (key := fits.datasets[3])]
    gain, carried, log_noise = np.meshgrid(*np.linspace([-60, -0.5, 0], [60, 2.5, 5], 70).T, indexing="ij")
    height = -((gain / 20) ** 2 + ((carried - 1) / 0.3) ** 2 + ((log_noise - 2.5) / 0.5) ** 2) / 2
    for x, y in zip(own.dep_delay, own.arr_delay, strict=True):
        height -= log_noise + 2.5 * np.log1p(((y - carried * x + gain) / np.exp(log_noise)) ** 2 / 4)
    exact = [
        np.average(each, weights=np.exp(height - height.max())) for each in (gain, carried, np.exp(log_noise))
    ]
    assert (np.abs(fits[key].mean - exact) < 4 * fits[key].mcse_mean).all()
