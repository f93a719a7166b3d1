import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from released import jobs
from released.jobs import FRAME, ODD_NAME, X

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.store.stored_array import StoredArray

pyplot.switch_backend("agg")
pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


JOBS = jobs.JOBS[max(jobs.JOBS)]
# These give no picture, or the same as another.
LEFT_OUT = ("pca of", "ingest", "apply", "own operation", "kept qr", "sample in JAX")
# Their per-row fields need the input, which only the call has.
IN_MEMORY = ("sparse projection", "mapped")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "INPUTS", tmp_path_factory.mktemp("inputs"))
        jobs.write_inputs()
        yield lambda name, out: JOBS[name]().run(out)


@pytest.mark.parametrize(
    "name", ["pca of a field", *(name for name in JOBS if not name.startswith(LEFT_OUT))]
)
def test_every_result_draws_exports_and_shows_as_a_table(name, run, tmp_path):
    run(name, tmp_path / "job")
    result = stored_result(tmp_path / "job")
    figure = result.plot()
    figure.canvas.draw()
    assert figure.axes
    assert all(axes.has_data() for axes in figure.axes)
    pyplot.close(figure)
    assert "<table>" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    tg.export(JOBS[name]().run(tmp_path / "job") if name in IN_MEMORY else result, tmp_path / "a.csv")
    assert len((tmp_path / "a.csv").read_text().splitlines()) > 1


def test_the_pictures_show_the_results_own_numbers():
    pca, fit = tg.pca(X), tg.regress(FRAME, "y ~ a + b")
    scree, scores, _ = pca.plot().axes
    np.testing.assert_array_equal(scree.lines[0].get_ydata(), pca.explained_variance_ratio)
    np.testing.assert_allclose(scores.collections[0].get_offsets(), pca.scores[:, :2])
    np.testing.assert_allclose(
        np.array(fit.plot().axes[0].collections[0].get_segments())[..., 0], fit.conf_int()[1:]
    )
    assert len(tg.MarkovChain([[0.5, 0.5], [0.1, 0.9]]).plot().axes) == 2
    pyplot.close("all")


def write_report(result, page, tmp_path, width=1280):
    tg.report(result, output=tmp_path / "a.html", overwrite=True)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((tmp_path / "a.html").as_uri())
    return page.inner_text("body")


def test_a_report_has_every_term_and_the_call_at_any_width(page, tmp_path):
    names = [f"the_share_of_the_households_in_the_district_that_have_{at}" for at in range(82)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 83)), columns=["y", *names])
    frame.to_parquet(tmp_path / "survey.parquet")
    fit = tg.regress(tmp_path / "survey.parquet", "y ~ .", where="y > -2", cov="hc1")
    fit.save(tmp_path / "saved")
    for width in (900, 390):
        text = write_report(tmp_path / "saved", page, tmp_path, width)
        assert all(each in text for each in (*names, "survey.parquet", "y > -2", "y ~ .", "hc1"))
        assert page.evaluate(
            "[...document.querySelectorAll('td')].every(td => td.getBoundingClientRect().right <= innerWidth)"
        )
    ticks = [each.get_text().replace("\n", "") for each in fit.plot().axes[0].get_yticklabels()]
    assert ticks == names[:20]

    pca = tg.pca(frame.iloc[:, 1:51], 10)
    text = write_report(pca, page, tmp_path)
    assert all(f"{each:.6g}" in text for each in pca.components.ravel()) and "array (" not in text
    scree, _, first = pca.plot().axes
    assert (scree.lines[0].get_xdata()[0], first.get_title("left")) == (0, "Component 0")
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tg.lasso(FRAME, "y ~ a + b"), "cv_errors"),
        (lambda: tg.scan(X[:, 1:], X[:, 0]), "pvalues"),
        (lambda: tg.mixed(FRAME.assign(g=np.arange(len(FRAME)) % 7), "y ~ a + (1 | g)"), "Residual"),
        (lambda: tg.glm(X[:, 1:], X[:, 0] > X[:, 0].mean(), ridge=1.0, method="iterative"), "residual"),
        (lambda: tg.sample(tg.Model(standard_normal, 1, np.negative), ess=500), "standard_normal in "),
    ],
)
def test_later_operations_report_and_export(call, words, page, tmp_path):
    result = call()
    assert words in write_report(result, page, tmp_path)
    assert page.locator("img").count() > 1
    tg.export(result, tmp_path / "a.csv")
    assert len((tmp_path / "a.csv").read_text().splitlines()) > 2


def test_a_report_has_the_effects_each_response_and_the_fit_that_was_updated(page, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(61, 4)), columns=["y", "v", "x", "z"])
    frame["firm"] = [f"firm {at % 6}" for at in range(60)] + ["alone"]
    fits = tg.regress(frame, "y + v ~ 1 | firm | x ~ z")
    assert "which is weak" in str(fits) and "singletons" in str(fits)
    text = write_report(fits, page, tmp_path)
    for fit in (fits["y"], fits["v"]):
        assert all(f"{each:.6g}" in text for each in (*fit.effects["firm"], *fit.pvalues))
    text = write_report(tg.regress(frame, "y ~ x + z", ridge=np.array([7.5])).update(frame), page, tmp_path)
    assert "y ~ x + z" in text and "[7.5]" in text and "_grid" not in text


def standard_normal(x):
    return -(x**2).sum(axis=1) / 2


def test_no_trace_is_drawn_across_draws_that_were_not_read():
    samples = tg.sample(tg.Model(standard_normal, 1, np.negative), chains=4, ess=15_000)
    _, trace, ranks = samples.plot().axes[:3]
    times, values = trace.lines[0].get_data()
    is_joined = np.isfinite(values[1:] + values[:-1])
    assert not is_joined.all() and np.diff(times)[is_joined].max() <= 6
    assert np.abs(ranks.images[0].get_array()).mean() < 0.2 * ranks.images[0].get_clim()[1]
    pyplot.close("all")


def test_only_a_sample_of_a_large_result_is_read(tmp_path, monkeypatch):
    pca = tg.pca(tg.read(np.tile(X, (50, 1))).replanned(30), keep=["scores"], out=tmp_path / "job")
    reads, read = [], StoredArray.read_chunk
    monkeypatch.setattr(
        StoredArray, "read_chunk", lambda self, index: reads.append(index) or read(self, index)
    )
    pyplot.close(pca.plot())
    assert 0 < len(reads) <= 8


@pytest.mark.parametrize(
    ("name", "words"),
    [("regress", ODD_NAME), ("pagerank", "Converged."), ("sample in JAX", "effective sample")],
)
def test_the_report_loads_nothing_and_keeps_names_as_text(name, words, run, page, tmp_path):
    run(name, tmp_path / "job")
    command = ["report", str(tmp_path / "job"), "--output", str(tmp_path / "a.html")]
    assert [main(command), main(command)] == [0, 2]
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "a.html").as_uri())
    assert words in page.inner_text("body")
    assert page.locator("b, i, script").count() == 0
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) > 1
    assert all(widths)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
