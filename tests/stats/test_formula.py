import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import tallgrass as tg
from tallgrass.hashes import hash_json


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.normal(size=900), "b": rng.uniform(1, 3, 900), "n": rng.integers(8, 12, 900)}
    )
    frame["c"], frame["d"] = rng.choice(["x", "Öl", "b b"], 900), rng.choice(["u", "v"], 900)
    frame["e"] = pd.Categorical(rng.choice(["low", "high"], 900), ["low", "high"])
    frame.loc[895:, "c"] = "late"
    frame.loc[895:, "d"] = ["u", "v", "u", "v", "u"]
    return frame.assign(y=np.exp(frame.a / 4 + (frame.c == "x") + rng.normal(size=900) / 4))


def in_parts(frame, folder, kind):
    for number, first in enumerate(range(0, len(frame), 300)):
        getattr(frame[first : first + 300], f"to_{kind}")(folder / f"{number}.{kind}", index=False)
    return tg.read(folder).replanned(250)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a + c",
        "y ~ C(n) + e",
        "y ~ c * d + a",
        "y ~ c:d",
        "y ~ a:c + b",
        "y ~ 0 + c + d",
        "y ~ d / a",
        "y ~ (a + b + d) ** 2",
        "np.log(y) ~ np.sqrt(b) + I(a ** 2) + I(a * (b > 2))",
        "y ~ center(a) * center(np.log(b))",
        "y ~ C(c, Treatment('x'))",
    ],
)
def test_a_formula_agrees_with_statsmodels(formula, frame):
    fit, peer = tg.regress(tg.read(frame).replanned(250), formula), smf.ols(formula, frame).fit()
    assert sorted(fit.names) == sorted(peer.params.index)
    assert_allclose([fit.coef, fit.stderr], [peer.params[fit.names], peer.bse[fit.names]], rtol=1e-9)
    statistics = [fit.r2, fit.adjusted_r2, fit.fvalue, fit.f_pvalue, fit.log_likelihood, fit.aic, fit.bic]
    wanted = [peer.rsquared, peer.rsquared_adj, peer.fvalue, peer.f_pvalue, peer.llf, peer.aic, peer.bic]
    assert_allclose(statistics, wanted, rtol=1e-8)
    assert_allclose(fit.residuals, peer.resid, atol=1e-11)
    assert_allclose(fit.predict(frame[:7].drop(columns="y")), peer.fittedvalues[:7])


@pytest.mark.parametrize("kind", ["csv", "parquet", "ingested"])
def test_categories_in_files_are_learnt_from_all_blocks_and_kept(kind, frame, tmp_path):
    frame = frame.assign(d=frame.d.mask(frame.index % 50 == 0))
    (tmp_path / "in").mkdir()
    table = in_parts(frame, tmp_path / "in", kind.replace("ingested", "csv"))
    table = tg.ingest(table, tmp_path / "store") if kind == "ingested" else table
    formula = "y ~ c + d + scale(a) + I(c == 'x'):b"
    with pytest.raises(tg.InputError, match='column "d": the value is missing'):
        tg.regress(table, formula)
    tg.regress(table, formula, missing="drop", out=tmp_path / "job", keep=["residuals"])
    fit, whole = tg.load(tmp_path / "job"), tg.regress(frame.dropna(), formula)
    assert (fit.names, fit.dropped) == (whole.names, 18)
    assert_allclose(fit.coef, whole.coef, rtol=1e-10)
    assert_allclose([fit.residuals, fit.leverage], [whole.residuals, whole.leverage], atol=1e-12)
    assert_allclose(fit.predict(table, "drop"), whole.fitted)


def test_a_dot_and_backticks(frame):
    frame = frame[["y", "a", "b"]].rename(columns={"b": "net pay"})
    assert tg.regress(frame, "y ~ .").names == ["Intercept", "a", "net pay"]
    assert tg.regress(frame, "y ~ log(`net pay`) - 1").names == ["log(`net pay`)"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ I(a - a.mean())", r"center\(x\)"),
        ("y ~ a + eval('1')", "may not hold"),
        ("y ~ I([each for each in a])", "may not hold"),
        ("y ~ (a + b + n) ** 99", "multiplies out"),
        ("Y ~ a + y", "two letter cases"),
        ("y ~ log(a)", "not finite where a = -"),
        ("y ~ log(c)", 'column "c"'),
        ("c ~ a", 'column "c"'),
        ("y ~ C(c, Treatment('nowhere'))", "no level"),
        *((text, r"y ~ a \+ b") for text in ["~ a", "y ~ a b", "y ~ (a", "y ~ a ~ b", "y ~ 3"]),
    ],
)
def test_a_faulty_formula_is_explained(formula, message, frame):
    with pytest.raises(tg.InputError, match=message):
        tg.regress(frame, formula)


def test_a_mistyped_number_does_not_make_a_category(frame):
    spoilt = frame.assign(b=frame.b.astype(str).mask(frame.index == 7, "2.5x"))
    with pytest.raises(tg.InputError, match=r'column "b".*C\(b\)'):
        tg.regress(spoilt, "y ~ b")


def test_a_huge_category_is_refused_with_its_size():
    frame = pd.DataFrame({"firm": np.arange(100_000), "y": 0.0})
    with pytest.raises(tg.InputError, match=r"100,000 columns.*74.5 GiB.*absorb"):
        tg.regress(frame, "y ~ C(firm)")


def test_an_unseen_level_is_refused(frame):
    with pytest.raises(tg.InputError, match="not fitted on"):
        tg.regress(frame, "y ~ d").predict(frame.assign(d="w")).compute()


def test_neither_a_given_nor_a_stored_formula_runs_code(frame, tmp_path):
    code = f"open('{tmp_path / 'made'}', 'w')"
    with pytest.raises(tg.InputError, match="may not hold"):
        tg.regress(frame, f"y ~ {code}")
    tg.regress(frame, "y ~ log(b)", out=tmp_path / "job")
    manifest = tmp_path / "job/zarr.json"
    edited = json.loads(manifest.read_text().replace('"log(b)": "log(b)"', f'"log(b)": "{code}"'))
    edited["attributes"]["tallgrass_checksum"] = hash_json(edited["attributes"]["tallgrass_job"])
    manifest.write_text(json.dumps(edited))
    with pytest.raises(tg.InputError, match="may not hold"):
        tg.load(tmp_path / "job").predict(frame).compute()
    assert not (tmp_path / "made").exists()


def test_letter_case_is_forgiven_in_a_name_and_questioned_in_a_level(tmp_path):
    (path := tmp_path / "a.csv").write_text("Y,Town\n1,Ève\n3,E\u0300ve\n5,Ur\n7,Ur\n", "utf-8")
    assert tg.regress(path, "y ~ town").coef.tolist() == [6, -4]
    path.write_text("y,town\n1,Eve\n3,eve\n5,Ur\n7,Ur\n")
    with pytest.raises(tg.InputError, match=r"Spell them alike.*C\(town\)"):
        tg.regress(path, "y ~ town")
    assert tg.regress(path, "y ~ C(town)").rank == 3


@pytest.mark.parametrize(
    ("formula", "fault"),
    [
        ("y ~ a + a^2 | c", "A power of a "),
        ("y ~ log(b)**2", r"A power of log\(b\) "),
        ("y ~ a + b*b", "A power of b "),
        ("y ~ (a - 1)^2", "A power of a "),
        ("y ~ a*(b - 1)", "only outside brackets"),
        ("y ~ 0 + a:(b - 1)", "only outside brackets"),
        ("y ~ (0 + a + b)", "only outside brackets"),
        ("y ~ a - b", "no term b "),
        ("y ~ a - offset(b)", r"no term offset\(b\) "),
        ("y ~ . - A", "no term A "),
        ("y ~ 1 | c | a - n ~ b", "no term n "),
    ],
)
def test_arithmetic_among_the_terms_is_refused(frame, formula, fault):
    with pytest.raises(tg.InputError, match=rf"{fault}.*I\(a - b\)"):
        tg.regress(frame, formula)


@pytest.mark.parametrize(
    "response", ["y - b", "y**2", "y^2", "(y + b) / 2", "-y", "log(b) - y", "100 * y / b"]
)
def test_signs_before_the_tilde_compute(frame, response):
    wanted = np.polyfit(frame.a, frame.eval(response.replace("^", "**")), 1)[::-1]
    assert_allclose(tg.regress(frame, f"{response} ~ a").coef, wanted)
    assert tg.regress(frame[["y", "b", "a"]], f"{response} ~ .").names[1:] == ["b"] * (
        "b" not in response
    ) + ["a"]


@pytest.mark.parametrize("response", ["y + b - n", "(y + b)"])
def test_a_sum_that_could_be_one_response_or_several_is_refused(frame, response):
    with pytest.raises(tg.InputError, match="one response or several"):
        tg.regress(frame, f"{response} ~ a")


@pytest.mark.parametrize(
    "formula",
    ["I(y - b) ~ I(a**2)", "y ~ (a + n)^2 - a:n - 1", "y ~ 0 + a/c", "y ~ . - n - b - y", "y ~ (. - c)^2"],
)
def test_signs_that_choose_terms_are_not_questioned(frame, formula):
    assert tg.regress(frame, formula, weights="b").nobs == len(frame)


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ a | c + n", {}), ("y ~ a", {"absorb": "n"}), ("y ~ a", {"cov": "cluster", "groups": ["c", "n"]})],
)
def test_a_column_of_ids_that_floats_would_merge_is_named(frame, formula, options):
    with pytest.raises(tg.InputError, match=r'Column "n" has an id of 2\^53.*as text'):
        tg.regress(frame.assign(n=frame.n + 2**60), formula, **options)
