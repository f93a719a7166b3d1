"""A user's value comes back from storage with its types, and is the same without storage."""

import collections
import dataclasses
import datetime
import json
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import sparse

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.store.records import packed, unpack
from tallgrass.store.values import ValueCodec


@dataclasses.dataclass(frozen=True)
class Fit:
    coef: np.ndarray
    steps: int

    def __post_init__(self):
        object.__setattr__(self, "steps", self.steps + 1)


class Pair(NamedTuple):
    left: object
    right: object


DAYS = pd.date_range("2020-01-01", periods=3, tz="Europe/Oslo", name="day")
FRAME = pd.DataFrame(
    {
        "a": [1.5, np.nan, 2],
        3: np.array([1, 2, 3], "int8"),
        ("x", 1): ["p", None, "=1"],
        "mixed": [1, "a", (2, 3)],
        "numbers as objects": np.array([1, 2, 3], object),
        "level": pd.Categorical(["b", "a", None], ["b", "a"], ordered=True),
        "cut": pd.cut([1, 5, 9], 2),
        "whole": pd.array([1, None, 3], "Int64"),
        "text": pd.array(["a", None, "c"], "string[pyarrow]"),
        "arrow": pd.array([1, None, 3], pd.ArrowDtype(pa.int16())),
        "month": pd.period_range("2020-01", periods=3, freq="M"),
        "when": DAYS,
        "rare": pd.arrays.SparseArray([0, 0, 1]),
    },
).set_axis(DAYS)
VALUES = {
    "numbers": (
        1,
        -0.0,
        float("inf"),
        float("nan"),
        10**5000 > 0,
        2**70,
        1j,
        True,
        Decimal("0.10"),
        Fraction(1, 3),
    ),
    "text": ["", "naïve\n雪", b"\x00\xff", None, datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)],
    "scalars": [
        np.float32(0.1),
        np.int8(3),
        np.bool_(True),
        np.str_("a"),
        np.datetime64("2020-01"),
        np.array(2.0),
    ],
    "keys": {
        1: 2,
        (1, "a"): np.ones(2),
        "../up": np.ones(2),
        "zarr.json": np.ones(2),
        "A": np.ones(1),
        "a": np.ones(2),
    },
    "kinds of dict": [
        collections.Counter("aab"),
        collections.OrderedDict(a=1),
        collections.defaultdict(list, a=[1]),
    ],
    "sets": [{1, 2}, frozenset("a")],
    "empty": [(), [], {}, np.zeros((0, 3)), pd.DataFrame(), pd.Series([], dtype="f4")],
    "array": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "odd arrays": [
        np.array(["a", "雪"]),
        np.array([b"a"]),
        np.array([None, (1, 2)], object),
        np.array(["a"], "T"),
        np.arange(3).astype(">f4"),
        np.arange(3).astype("m8[s]"),
        np.zeros(2, [("a", "i4"), ("b", "f8")]),
        np.ma.masked_invalid([1, np.nan]),
    ],
    "many arrays": [np.arange(at) for at in range(200)],
    "sparse": [sparse.eye_array(3, format=each) for each in ("csr", "csc", "coo", "dia", "lil")]
    + [sparse.csr_matrix([[1]])],
    "frame": FRAME,
    "grouped": FRAME.groupby(["whole", "level"], observed=False).a.agg(["mean", "size"]),
    "series": FRAME.level,
    "pandas scalars": {DAYS[0]: pd.Timedelta(1), pd.Interval(0, 1): pd.Period("2020"), "no": [pd.NA, pd.NaT]},
    "dataclass": Fit(np.ones(2), 1),
    "named tuple": Pair(1, [Pair(2, SimpleNamespace(a=1))]),
    "records": [{"k": 1, "fit": Fit(np.ones(2), 1)}, {"k": 2, "fit": Fit(np.zeros(2), 1)}],
    "our own result": {"law": tg.Gaussian([1.0, 2.0], 1)},
}


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, pd.DataFrame):
        pd.testing.assert_frame_equal(one, other, check_exact=True, check_index_type=True)
    elif isinstance(one, pd.Series):
        pd.testing.assert_series_equal(one, other, check_exact=True)
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, dict):
        assert_same(list(one.items()), list(other.items()))
    elif sparse.issparse(one):
        assert_same(one.toarray(), other.toarray())
    else:
        assert repr(one) == repr(other)
        assert getattr(one, "strides", None) == getattr(other, "strides", None) or not one.size


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_the_same_through_every_step_and_can_be_shown_and_exported(name, tmp_path, capsys):
    value = VALUES[name]

    @tg.operation
    def through(run, classes=(Fit, Pair)):
        folded = run.fold("fold", np.ones(2), lambda block: VALUES[name])
        (mapped,) = run.map("map", lambda _: folded, [0])
        return run.loop("loop", None, lambda _: mapped, limit=1)

    for job in ({}, {"out": tmp_path / "job"}, {"out": tmp_path / "job"}):
        assert_same(through(**job), value)
    assert_same(tg.map(lambda _: VALUES[name], [0], out=tmp_path / "map")[0], value)
    for folder in ("job", "map"):
        assert main(["show", str(tmp_path / folder)]) == 0
        capsys.readouterr()
        assert main(["show", str(tmp_path / folder), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)
        assert main(["report", str(tmp_path / folder), "--output", str(tmp_path / f"{folder}.html")]) == 0
        # Arrays of different lengths make no table, which is said.
        status = main(["export", str(tmp_path / folder), str(tmp_path / f"{folder}.parquet")])
        assert status == 0 or "differ in length" in capsys.readouterr().err


def test_without_the_users_code_a_dataclass_is_a_namespace(tmp_path):
    assert tg.fold(np.ones(2), lambda block: (Fit(block, 1), Pair(1, 2)), out=tmp_path / "job")[0].steps == 2
    fit, pair = tg.load(tmp_path / "job")
    assert (type(fit), fit.steps, fit.coef.tolist()) == (SimpleNamespace, 2, [[1], [1]])
    assert (tuple(pair), pair.right) == ((1, 2), 2)


@pytest.mark.parametrize("stored", [False, True])
def test_what_is_no_value_is_refused_with_its_place(stored, tmp_path):
    itself = []
    itself.append(itself)
    job = {"out": tmp_path / "job"} if stored else {}
    with pytest.raises(tg.InputError, match="A function at \"fit/0\" can't be a job's value"):
        tg.fold(np.ones(2), lambda block: {"fit": [lambda: 0]}, **job)
    with pytest.raises(tg.InputError, match="holds itself"):
        tg.fold(np.ones(2), lambda block: itself, **job)


def test_a_stored_name_calls_nothing():
    forged = json.dumps(["object", "subprocess:Popen", ["dict", "args", "true"]]).encode() + b"\n"
    assert unpack(forged, ValueCodec(loaded=True)) == SimpleNamespace(args="true")


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
arrays = hnp.arrays(
    hnp.scalar_dtypes() | hnp.unicode_string_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)
)
trees = st.recursive(
    leaves | arrays,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.builds(Pair, inner, inner) | st.dictionaries(leaves, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(trees)
def test_any_tree_comes_back(value):
    codec = ValueCodec({"Pair": Pair})
    assert_same(unpack(packed(value, codec), codec), value)
    assert_same(codec.as_stored(value), value)
    assert_same(codec.settled(value), value)
