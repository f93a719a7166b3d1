"""Kills of clients, workers and schedulers at seeded random moments, in every kind of job.

Each job must end with the bits of an undisturbed run on threads.
"""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from every_operation import bits, calls, with_out
from harness import Row, fresh
from parts.clusters import Standing

import tallgrass as tg

KILLS, SIZE = 200, 0.1
MOST_KILLS_OF_A_JOB = 4
PATIENCE_SECONDS = 300
VICTIMS = {"client": 0.4, "worker": 0.4, "scheduler": 0.2}

# A server that has the libraries loaded, so that the kills fall in the work and not in imports.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([__name__, "tallgrass.engine.jobs.submit"])


def carry_out(name, out, address, submits):
    """What a user's script would do, each time that it is run."""
    function, arguments, options = with_out(calls(SIZE)[name](), out)
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        try:
            if submits:
                tg.submit(function, *arguments, **options, client=address).result()
            else:
                function(*arguments, **options, client=address)
        except tg.JobError as error:
            sys.exit(f"{name}: {error}")


class Soak:
    def __init__(self):
        (folder := fresh("cluster")).mkdir(parents=True)
        self.cluster, self.rng = Standing(folder).start(), np.random.default_rng(0)
        self.kills = Counter()

    def begin(self, name, out, submits):
        process = context.Process(
            target=carry_out, args=(name, out, str(self.cluster.setup.scheduler_file), submits)
        )
        process.start()
        while process.is_alive() and state_of(out) != "running":
            time.sleep(0.01)
        return process

    def job(self, name, seconds):
        """Gives the folder once its job has ended, or None if the job failed."""
        out, submits, rng = fresh("soak"), self.rng.random() < 0.5, self.rng
        process = self.begin(name, out, submits)
        for _ in range(MOST_KILLS_OF_A_JOB):
            victim, pids = rng.choice(list(VICTIMS), p=list(VICTIMS.values())), self.worker_pids()
            process.join(rng.uniform(0, 0.7 * seconds))
            if state_of(out) != "running" or self.kills.total() >= KILLS:
                break
            pid = {"client": process.pid, "worker": rng.choice(pids), "scheduler": self.cluster.facts["pid"]}[
                victim
            ]
            os.kill(int(pid), signal.SIGKILL)
            self.kills[str(victim)] += 1
            if victim == "scheduler":
                self.cluster.kill()
                self.cluster.start()
                process.join(PATIENCE_SECONDS)
                assert process.exitcode is not None, "a client hangs without its scheduler"
            if victim != "worker":
                process.join()
                process = self.begin(name, out, submits)
        process.join(PATIENCE_SECONDS)
        process.kill()
        return out if process.exitcode == 0 else None

    def worker_pids(self):
        while not (pids := list(self.cluster.client.run(os.getpid, on_error="ignore").values())):
            time.sleep(0.1)
        return pids


def state_of(out):
    with suppress(tg.StoreError):
        return tg.Job(out).status().state
    return None


def rows():
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
    )
    expected, seconds = {}, {}
    for name in calls(SIZE):
        carry_out(name, out := fresh("threads"), None, False)
        expected[name], seconds[name] = bits(out), 0.3 + tg.Job(out).status().seconds
    soak, same, harmed = Soak(), [], set()
    try:
        while soak.kills.total() < KILLS:
            for name in sorted(expected, key=lambda name: name in harmed):
                before, out = soak.kills.total(), soak.job(name, seconds[name])
                is_same = out is not None and bits(out) == expected[name] and not tg.Job(out).verify()
                if soak.kills.total() > before or not is_same:
                    same.append(is_same)
                    harmed.add(name)
                print(f"{name}: {soak.kills.total()} kills, {is_same=}", file=sys.stderr, flush=True)
                if soak.kills.total() >= KILLS:
                    break
    finally:
        soak.cluster.kill()
    work = f"{KILLS} kills, in {len(same)} jobs of {len(harmed)} kinds, called or submitted"
    note = ", ".join(f"{count} {victim}s" for victim, count in sorted(soak.kills.items()))
    yield Row(
        work, "a run on threads", f"{sum(same)} of {len(same)} the same", "", "", "all", all(same), note
    )
