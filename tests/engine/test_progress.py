"""What a job says of its end, and of its failure."""

from types import SimpleNamespace

import numpy as np
import pytest

import tallgrass as tg
from tallgrass.engine.progress import Progress
from tallgrass.store.attempts import Activity


@pytest.fixture
def watched(monkeypatch):
    """A job's progress on a clock that the test moves, and what it has reported."""
    clock, seen = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(
        "tallgrass.engine.progress.time", SimpleNamespace(monotonic=lambda: clock.now, time=float)
    )
    return clock, Progress(None, seen.append), seen


@pytest.mark.parametrize(
    ("target", "rises", "value_at"),
    [(3000, True, lambda at: 30 * at), (1e-10, False, lambda at: 10 ** (-at / 10))],
)
def test_the_time_left_is_that_to_the_goal(target, rises, value_at, watched):
    clock, progress, seen = watched
    progress.set_goal("figure", target, rises)
    for clock.now in range(0, 30, 10):
        progress.report_figures({"figure": value_at(clock.now)}, "pass", clock.now, False)
    clock.now = 22
    progress.report_step(Activity("step", 15, 16, 2.0), True)
    assert (seen[-1].seconds_left, seen[-1].share) == pytest.approx((78, 0.2))
    clock.now = 101
    progress.report_step(Activity("step", 1, 16, 2.0), True)
    assert seen[-1].seconds_left is None


def test_a_step_has_a_time_only_if_the_job_ends_with_it(monkeypatch):
    seen, report = [], Progress._report

    def record(progress, activity):
        progress._callback = seen.append
        report(progress, activity)

    monkeypatch.setattr(Progress, "_report", record)
    rows = tg.read(np.random.default_rng(0).normal(size=(4000, 30))).replanned(200)
    tg.describe(rows)
    assert any(each.seconds_left for each in seen) and seen[-1].share == 1
    seen.clear()
    tg.pca(rows, 2, method="randomized")
    shares = [each.share for each in seen if each.share is not None]
    assert shares == sorted(shares) and shares[-1] == 1
    assert not any(each.seconds_left for each in seen if not each.goal)


def test_a_failure_begins_with_its_cause_and_then_the_users_lines(tmp_path):
    def divide(block):
        return 1 // 0

    with pytest.raises(ZeroDivisionError):
        tg.fold(np.ones((4, 2)), divide, out=tmp_path / "job")
    status = tg.Job(tmp_path / "job").status()
    cause, own, whole = status.error.split("\n\n")[:3]
    assert cause == status.cause == "ZeroDivisionError: integer division or modulo by zero"
    assert "return 1 // 0" in own and "src/tallgrass" not in own and whole.startswith("Traceback")
