"""A cluster on Slurm. The scheduler is a job of its own, which keeps the workers' jobs submitted."""

import itertools
import logging
import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from dask.utils import parse_bytes

from tallgrass.cluster.certificates import write_private
from tallgrass.cluster.setup import Begun, Setup
from tallgrass.errors import JobError

_CHECK_SECONDS, _LONGEST_PAUSE = 10, 600
_ENDED = ["BF", "CA", "CD", "CG", "DL", "F", "NF", "OOM", "PR", "TO"]
# The options of sbatch that size a job or choose its hardware. They are meant for the workers.
_SIZING = re.compile(
    r"--(gres|gpu|cpus-per|mincpus|mem|tres-per|ntasks|nodes|exclusive|constraint|licenses|tmp|time|array"
    r"|job-name|output|error)|-[GcnNCLtaJoe]"
)

_log = logging.getLogger("tallgrass")


def start_scheduler_job(setup: Setup, node: str, log: Path, ready: str, begun: Begun) -> str:
    """Submit the scheduler, with `node` as its input. Gives its log, once that says `ready`."""
    given = setup.state_folder / "node.json"
    write_private(given, node.encode())
    write_private(log, b"")
    try:
        job = _submit(
            setup,
            given,
            "--job-name=tallgrass-scheduler",
            f"--time={setup.scheduler_walltime}",
            f"--mem={parse_bytes(setup.scheduler_memory) >> 20}M",
            f"--output={log}",
            *scheduler_options(setup),
        )
        begun(partial(_slurm, "scancel", job))
        for check in itertools.count(1):
            if ready in log.read_text():
                break
            if check % 10 == 0 and not _queued([job]):
                raise JobError(f"The scheduler's Slurm job {job} ended at once. See {log}.")
            if check == 20:
                _log.warning("Waiting for Slurm to start the scheduler's job %s.", job)
            time.sleep(0.25)
    finally:
        given.unlink()
    return log.read_text()


def scheduler_options(setup: Setup) -> list[str]:
    if setup.scheduler_directives is not None:
        return _words(setup.scheduler_directives)
    kept, is_sizing = [], False
    for word in _words(setup.directives):
        # A word without a dash is the value of the option before it.
        is_sizing = bool(_SIZING.match(word)) if word.startswith("-") else is_sizing
        kept += [word] * (not is_sizing)
    return kept


@contextmanager
def workers_kept(setup: Setup, node: str, have_joined: Callable[[], Collection[str]]) -> Iterator[None]:
    """Meanwhile each job that ends is replaced. `have_joined` gives the jobs whose workers are there."""
    given, stopping = setup.state_folder / "workers.json", threading.Event()
    write_private(given, node.encode())
    (setup.state_folder / "logs").mkdir(mode=0o700, exist_ok=True)
    keeper = threading.Thread(target=_keep_workers, args=(setup, given, have_joined, stopping))
    keeper.start()
    try:
        yield
    finally:
        stopping.set()
        keeper.join()
        given.unlink(missing_ok=True)


def _keep_workers(
    setup: Setup, given: Path, have_joined: Callable[[], Collection[str]], stopping: threading.Event
) -> None:
    assert setup.workers and setup.memory
    options = [
        "--job-name=tallgrass-workers",
        f"--cpus-per-task={setup.workers}",
        f"--mem={-(-setup.workers * parse_bytes(setup.memory) >> 20)}M",
        f"--time={setup.walltime}",
        f"--output={setup.state_folder}/logs/workers-%j.log",
        *_words(setup.directives),
    ]
    jobs, served, failures, due = set[str](), set[str](), 0, 0.0
    while not stopping.is_set():
        try:
            if joined := jobs.intersection(have_joined()) - served:
                served, failures = served | joined, 0
            ended = jobs - _queued(jobs)
            stillborn, jobs, served = ended - served, jobs - ended, served - ended
            if stillborn:
                raise JobError(
                    f"job {min(stillborn)} ended before a worker had joined. See {setup.state_folder}/logs."
                )
            while len(jobs) < setup.jobs and time.monotonic() >= due and not stopping.is_set():
                jobs.add(_submit(setup, given, *options))
        except JobError as error:
            failures += 1
            pause = min(_CHECK_SECONDS * 2 ** min(failures, 10), _LONGEST_PAUSE)
            due = time.monotonic() + pause
            _log.warning("Slurm gave no workers, and is asked again in %g seconds: %s", pause, error)
        stopping.wait(_CHECK_SECONDS)
    if jobs:
        with suppress(JobError):
            _slurm("scancel", *jobs)


def _submit(setup: Setup, given: Path, *options: str) -> str:
    script = f"#!/usr/bin/env bash\n{setup.node_command} < {shlex.quote(str(given))}\n"
    answer = _slurm("sbatch", "--parsable", "--no-requeue", "--ntasks=1", *options, script=script)
    return answer.strip().partition(";")[0]


def _queued(jobs: Collection[str]) -> set[str]:
    """Those that have not ended. By their ids, since a plain listing leaves hidden partitions out."""
    if not jobs:
        return set()
    try:
        listed = _slurm(
            "squeue", "--all", f"--jobs={','.join(jobs)}", "--states=all", "--noheader", "--format=%i %t"
        )
    except JobError as error:
        if "Invalid job id" not in str(error):  # Slurm has forgotten it.
            raise
        return set()
    return {job for job, state in map(str.split, listed.splitlines()) if state not in _ENDED}


def _words(directives: list[str]) -> list[str]:
    return [word for each in directives for word in shlex.split(each)]


def _slurm(*command: str, script: str = "") -> str:
    # These would filter the answer, or give a job the sizes of the one that submits it.
    ignored = ("SQUEUE_", "SCANCEL_", *["SLURM_"] * ("SLURM_JOB_ID" in os.environ))
    environment = {
        name: each
        for name, each in os.environ.items()
        if name == "SLURM_CONF" or not name.startswith(ignored)
    }
    try:
        return subprocess.run(
            command, input=script, capture_output=True, text=True, check=True, env=environment
        ).stdout
    except FileNotFoundError:
        raise JobError(f"{command[0]} is not installed. Start a Slurm set-up on a login node.") from None
    except subprocess.CalledProcessError as error:
        raise JobError(f"{command[0]} failed: {error.stderr.strip()}") from None
