import gc

import numpy as np
import pytest
from engine import toy
from engine.toy import add_up
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg
from tallgrass.data.text import parts

VALUES = np.random.default_rng(0).integers(1, 999, size=(1000, 2)).astype(float)
SHARES = VALUES / VALUES.sum(axis=0)


@pytest.fixture
def path(tmp_path, small_parts):
    np.savetxt(tmp_path / "t.csv", VALUES, "%d", ",", header="a,b", comments="")
    return tmp_path / "t.csv"


def data_bytes(path):
    return path.stat().st_size - len("a,b\n")


def stored_parts(out):
    return sorted(out.glob("_work/steps/*/parts-*/*/*"))


def interrupt(*args):
    raise KeyboardInterrupt


def test_reading_selecting_and_printing_parse_nothing(path, parsed_bytes):
    table = tg.read(path)
    assert "'a', 'b'" in repr(table["a"].beside(tg.read(path)["b"]))
    assert not parsed_bytes


def test_many_passes_parse_once_in_small_parts_and_leave_no_scratch(path, parsed_bytes, scratch):
    result = add_up(path, max_iter=4)
    assert_allclose(result.sums, 4 * VALUES.sum(axis=0))
    assert sum(parsed_bytes) == data_bytes(path)
    assert max(parsed_bytes) < 1100
    assert not any(scratch.iterdir())
    assert_allclose(result.shares, SHARES / 4)


def test_a_lazy_array_keeps_its_parts_for_as_long_as_it_lives(path, parsed_bytes, scratch, two_workers):
    array = tg.read(path).array
    gc.collect()
    assert_array_equal(array.compute(), VALUES)
    assert_array_equal(two_workers.compute(array).result(), VALUES)
    assert sum(parsed_bytes) == data_bytes(path)
    del array
    gc.collect()
    assert not any(scratch.iterdir())


def test_a_finished_job_keeps_no_parts_and_parses_no_more(path, tmp_path, parsed_bytes):
    add_up(path, out=tmp_path / "job", keep=["shares"])
    assert sum(parsed_bytes) == data_bytes(path)
    assert not stored_parts(tmp_path / "job")
    assert_allclose(add_up(path, out=tmp_path / "job", keep=["shares"]).shares, SHARES)
    assert sum(parsed_bytes) == data_bytes(path)


def test_a_loaded_result_computes_its_rows_from_the_file(path, tmp_path):
    add_up(path, out=tmp_path / "job")
    assert_allclose(tg.load(tmp_path / "job").shares, SHARES)


def test_a_resumed_job_parses_only_the_parts_that_were_lost(path, tmp_path, parsed_bytes, monkeypatch):
    out = tmp_path / "job"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(toy, "column_sums", interrupt)
        add_up(path, out=out)
    gone, cut, flipped, *rest = stored_parts(out)
    assert rest
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-10])
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    parsed_bytes.clear()
    assert_array_equal(add_up(path, out=out).sums, VALUES.sum(axis=0))
    assert len(parsed_bytes) == 3


def test_a_file_rewritten_before_the_resume_is_refused(path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts, "parse", interrupt)
        add_up(path, out=tmp_path / "job")
    path.write_text("a,b\n1,2\n")
    with pytest.raises(tg.StoreError, match="has changed"):
        add_up(path, out=tmp_path / "job")


@pytest.mark.parametrize("out", [None, "job"])
def test_workers_parse_and_share_the_parts(path, tmp_path, parsed_bytes, two_workers, out):
    result = add_up(path, client=two_workers, out=out and tmp_path / out)
    assert_array_equal(result.sums, VALUES.sum(axis=0))
    assert not parsed_bytes


def test_a_bad_argument_or_a_text_column_is_refused_before_parsing(path, tmp_path, parsed_bytes):
    with pytest.raises(tg.InputError, match="factor"):
        add_up(path, factor=-1)
    path.write_text("a,b\n1,x\n")
    with pytest.raises(tg.InputError, match='line 2, column "b"'):
        add_up(path, out=tmp_path / "job")
    assert not parsed_bytes
    assert not (tmp_path / "job").exists()


def test_text_beside_an_array_must_have_as_many_rows(path):
    assert_array_equal(add_up(tg.read(path).beside(tg.read(np.ones(1000)))).sums[2], 1000)
    with pytest.raises(tg.InputError, match="1,000 rows, but the array has 999"):
        add_up(tg.read(path).beside(tg.read(np.ones(999))))


@pytest.mark.parametrize("end", ["", "\n\n", "\r\n"])
@pytest.mark.parametrize("job", [tg.fit_gaussian, tg.ingest])
def test_a_job_of_one_pass_parses_once(path, tmp_path, parsed_bytes, end, job):
    path.write_text(path.read_text() + end)
    found = job(path, out=tmp_path / "job")
    assert_allclose(found.mean if job is tg.fit_gaussian else found.array.mean(axis=0), VALUES.mean(axis=0))
    assert sum(parsed_bytes) == data_bytes(path)


@pytest.mark.parametrize("odd", ["", "  ", ",", "# note", "\r"])
def test_a_line_that_is_no_row_changes_nothing_in_a_job_of_one_pass(path, odd):
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:700], odd, *lines[700:]]))
    fit = tg.fit_gaussian(path)
    assert (fit.rows, fit.dropped) == (1000, 0)
    assert_allclose(fit.mean, VALUES.mean(axis=0))


@pytest.mark.parametrize(
    ("odd", "message"),
    [("1,x", 'line 701, column "b"'), ("1,", 'line 701, column "b"'), ("1,2,3", "line 701: the row has 3")],
)
def test_a_late_fault_is_named_in_a_job_of_one_pass(path, tmp_path, odd, message):
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:700], odd, *lines[700:]]))
    with pytest.raises(tg.InputError, match=message):
        tg.fit_gaussian(path, out=tmp_path / "job")
    path.write_text("\n".join(lines))
    assert_allclose(tg.fit_gaussian(path, out=tmp_path / "job").mean, VALUES.mean(axis=0))


def test_a_job_that_is_refused_for_a_row_of_totals_leaves_nothing(path, tmp_path):
    path.write_text(path.read_text() + "{:.0f},{:.0f}\n".format(*VALUES.sum(axis=0)))
    with pytest.raises(tg.InputError, match="line 1002"):
        tg.fit_gaussian(path, out=tmp_path / "job")
    assert not (tmp_path / "job").exists()
    fit = tg.fit_gaussian(tg.read(path, totals=True), out=tmp_path / "job")
    assert_allclose(fit.mean, VALUES.mean(axis=0))


ODD_LINES = [
    "",
    " ",
    ",",
    "#x,1",
    "% a",
    "1,",
    "NA,NA",
    "1",
    "1,2,3",
    "x,2",
    " 3, 4",
    '"5",6',
    "1,2\r3,4",
    "true,1",
    "1e400,2",
    "9007199254740993,1",
    "Total,99",
    "é,1",
    "\x1a",
]


@pytest.mark.parametrize("seed", range(60))
def test_the_short_cuts_give_what_the_careful_reading_gives(path, monkeypatch, seed):
    rng, lines = np.random.default_rng(seed), path.read_text().splitlines()
    for odd in rng.choice(ODD_LINES, rng.integers(1, 3)):
        lines.insert(rng.choice([rng.integers(300, 1000), len(lines)]), odd)
    end = str(rng.choice(["\n", "\r\n"]))
    path.write_bytes((end.join(lines) + end * rng.integers(3)).encode())

    def outcome():
        try:
            return tg.fit_gaussian(path, missing=["drop", "error"][seed % 2]).to_dict()
        except tg.InputError as error:
            return str(error)

    quick = outcome()
    monkeypatch.setattr("tallgrass.data.text.parsing.is_plain", lambda *_: False)
    assert quick == outcome()
