"""Calls, kills, edits, outages and overwrites, in any order on one folder."""

import json
import os
import shutil
import tempfile
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import dask
import numpy as np
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from parts.interrupts import at_step, at_write

import tallgrass as tg

ROWS = np.arange(24.0).reshape(12, 2) ** 0.5


def operations(data, factor):
    """Each takes a size that may grow. `factor` is a constant in the user's code."""

    @tg.operation(grows=("size",))
    def own(run, rows: tg.Table, size):
        def advance(total):
            return run.fold("sum", rows, lambda block: np.sin(block * factor + total).sum())

        return run.loop("loop", 0.0, advance, limit=size), run.map("map", lambda at: at / size, range(size))

    def step(state, rng):
        return {"x": state["x"] / 2 + factor * rng.random(len(state["x"]))}

    return {
        "own": lambda size, **job: own(data, size, **job),
        "map": lambda size, **job: tg.map(lambda at: at * factor, range(size), **job),
        "mixture": lambda size, **job: tg.mixture(data, 1, tol=0, max_iter=size, keep=["labels"], **job),
        "project": lambda size, **job: tg.project(data, size, **job),
        "chains": lambda size, **job: tg.run_chains(
            step, lambda rng, n: {"x": np.zeros(n)}, 2, 90 * size, **job
        ),
    }


def contents(result):
    for name in ("array", "log_likelihoods"):
        if hasattr(result, name):
            return np.asarray(getattr(result, name)).tolist()
    return (
        np.asarray(result["x"]).tolist()
        if hasattr(result, "chains")
        else json.loads(json.dumps(list(result)))
    )


calls = st.tuples(st.sampled_from(list(operations(None, None))), st.integers(1, 3), st.booleans())
faults = st.none() | st.tuples(st.sampled_from(["kill", "kill", "away", "edit"]), st.integers(0, 25))


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.data, self.away, self.out = self.root / "data.zarr", self.root / "away", self.root / "job"
        self.factor, self.edition, self.last, self.published = 1, 0, ("own", 1, False), []
        self.fresh = {}
        self.edit_data()

    @rule()
    def edit_data(self):
        self.come_back()
        self.edition = 1 + self.edition % 2
        zarr.create_array(
            self.data, data=ROWS * self.edition, chunks=(4, 2), compressors=None, overwrite=True
        )
        for path in self.data.rglob("*"):
            os.utime(path, (self.edition, self.edition))

    @rule()
    def edit_code(self):
        self.factor = 1 + self.factor % 2

    @rule()
    def go_away(self):
        with suppress(FileNotFoundError):
            self.data.rename(self.away)

    @rule()
    def come_back(self):
        with suppress(FileNotFoundError):
            self.away.rename(self.data)

    @rule(size=st.none() | st.integers(1, 3), overwrite=st.none() | st.booleans(), fault=faults)
    def call_again(self, size, overwrite, fault):
        name, last_size, last_overwrite = self.last
        self.call((name, size or last_size, last_overwrite if overwrite is None else overwrite), fault)

    @rule(call=calls, fault=faults)
    def call(self, call, fault):
        name, size, overwrite = self.last = call
        right, (kind, moment) = self.answer(name, size), fault or (None, 0)
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(num_workers=1))
            stack.enter_context(warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning))
            harm = {"away": self.go_away, "edit": self.edit_data}.get(kind)
            reached = stack.enter_context(
                at_write(moment) if kind == "kill" else at_step(moment % 6, harm or int)
            )
            try:
                result = operations(self.data, self.factor)[name](size, out=self.out, overwrite=overwrite)
            except KeyboardInterrupt:
                # It may have been published just before the kill.
                self.published += [right] * bool(self.published)
            except tg.TallgrassError:
                assert not overwrite or self.away.exists() or (reached and harm)
            else:
                assert contents(result) == right
                self.published = [right]

    @invariant()
    def a_result_is_only_ever_replaced_by_another(self):
        if self.published:
            result = tg.load(self.out)
            if "has not finished" in "".join(getattr(result, "problems", ())):
                # An extension shows its draws so far, which begin with the published ones.
                result = contents(result)
                assert any([each[: len(old[0])] for each in result] == old for old in self.published)
            else:
                assert contents(result) in self.published

    def answer(self, name, size):
        key = name, size, self.factor, self.edition
        if key not in self.fresh:
            data = zarr.create_array(
                self.root / "copy", data=ROWS * self.edition, chunks=(4, 2), compressors=None, overwrite=True
            )
            with warnings.catch_warnings(action="ignore"):
                call = operations(data, self.factor)[name]
                self.fresh[key] = contents(call(size, out=self.root / f"fresh {len(self.fresh)}"))
        return self.fresh[key]

    def teardown(self):
        shutil.rmtree(self.root)


TestFolder = Folder.TestCase
TestFolder.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 30)),
    stateful_step_count=25,
    deadline=None,
    derandomize=True,
    database=None,
)
