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
from tallgrass.errors import InputError, JobError

_CHECK_SECONDS, _LONGEST_PAUSE = 10, 600
_CHECK_WORKERS = "Check the set-up's walltime, workers, memory and directives."
_WORKERS_FILE = "workers.jobs"
_ENDED = ["BF", "CA", "CD", "CG", "DL", "F", "NF", "OOM", "PR", "TO"]
# The options of sbatch that size a job or choose its hardware. They are meant for the workers.
_SIZING = re.compile(
    r"--(gres|gpu|cpus-per|mincpus|mem|tres-per|ntasks|nodes|exclusive|constraint|licenses|tmp|time|array"
    r"|job-name|output|error)|-[GcnNCLtaJoe]"
)
# They would give other jobs than those that are asked for, or jobs that can't be found again.
_UNSUPPORTED = re.compile(r"--(arr|clusters?(=|$)|wait(=|$)|wrap|test)|-[aMW]")
_MEMORY = re.compile(r"--mem(-per-[cg]pu)?(=|$)")
# The reasons for which a job stays in the queue for ever.
_NEVER = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid|NotAllowed|NeverSatisfied|PerJob"
    r"|PerNode|MaxMemPerLimit|QOSMin"
)

_log = logging.getLogger("tallgrass")


def start_scheduler_job(setup: Setup, node: str, log: Path, ready: str, begun: Begun) -> tuple[str, str]:
    """Submit the scheduler, with `node` as its input. Gives its job, and its log once that says `ready`."""
    for word in _words([*setup.directives, *(setup.scheduler_directives or ())]):
        if _UNSUPPORTED.match(word):
            raise InputError(
                f"The directive {word} can't be used, since the set-up keeps its own jobs submitted, one by "
                "one and on this cluster. Leave it out; `jobs` says how many."
            )
    given = setup.state_folder / "node.json"
    write_private(given, node.encode())
    write_private(log, b"")
    write_private(setup.state_folder / _WORKERS_FILE, b"")
    try:
        _submit(setup, given, "--test-only", *_worker_options(setup))
    except JobError as error:
        given.unlink()
        raise JobError(f"Slurm would not run the workers' jobs. {error}\n{_CHECK_WORKERS}") from None
    try:
        job = _submit(
            setup,
            given,
            "--job-name=tallgrass-scheduler",
            f"--time={setup.scheduler_walltime}",
            f"--output={_escape(log)}",
            *_with_memory(scheduler_options(setup), parse_bytes(setup.scheduler_memory)),
        )
        begun(partial(_slurm, "scancel", job))
        for check in itertools.count(1):
            if ready in log.read_text():
                break
            if check % 10 == 0:
                _require_viable(job, log)
            if check == 20:
                _log.warning("Waiting for Slurm to start the scheduler's job %s.", job)
            time.sleep(0.25)
    finally:
        given.unlink()
    _require_viable_workers(setup)
    return job, log.read_text()


def is_queued(job: str) -> bool:
    return bool(_queued([job]))


def cancel_jobs(setup: Setup, scheduler_job: str) -> None:
    """The workers' too, which a scheduler that no longer answers would leave in the queue."""
    file = setup.state_folder / _WORKERS_FILE
    if jobs := _queued([scheduler_job, *(file.read_text().split() if file.exists() else ())]):
        _slurm("scancel", *jobs)


def _require_viable(job: str, log: Path) -> None:
    reason = _queued([job]).get(job)
    if reason is None:
        raise JobError(f"The scheduler's Slurm job {job} ended at once. See {log}.")
    if _NEVER.search(reason):
        raise JobError(
            f"Slurm will never start the scheduler's job: {reason}. Change the set-up's scheduler_walltime, "
            "scheduler_memory or scheduler_directives."
        )


def _require_viable_workers(setup: Setup) -> None:
    """Slurm queues a job that can never start, and says so only once it has tried to place it."""
    deadline = time.monotonic() + _CHECK_SECONDS
    while time.monotonic() < deadline:
        jobs = (setup.state_folder / _WORKERS_FILE).read_text().split()
        reason = _queued(jobs[:1]).get(jobs[0], "") if jobs else "None"
        if _NEVER.search(reason):
            raise JobError(f"Slurm would not run the workers' jobs: {reason}. {_CHECK_WORKERS}")
        if reason != "None":
            return
        time.sleep(0.25)


def _worker_options(setup: Setup) -> list[str]:
    assert setup.workers and setup.memory
    return [
        "--job-name=tallgrass-workers",
        f"--cpus-per-task={setup.workers}",
        f"--time={setup.walltime}",
        f"--output={_escape(setup.state_folder)}/logs/workers-%j.log",
        *_with_memory(_words(setup.directives), setup.workers * parse_bytes(setup.memory)),
    ]


def _with_memory(options: list[str], size: int) -> list[str]:
    """Slurm takes only one way of asking for it."""
    return options if any(map(_MEMORY.match, options)) else [f"--mem={-(-size >> 20)}M", *options]


def _escape(path: Path) -> str:
    """In the name of an output file, Slurm expands % and a letter."""
    return str(path).replace("%", "%%")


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
def maintain_workers(setup: Setup, node: str, have_joined: Callable[[], Collection[str]]) -> Iterator[None]:
    """Meanwhile each job that ends is replaced. `have_joined` gives the jobs whose workers are there."""
    given, stopping = setup.state_folder / "workers.json", threading.Event()
    write_private(given, node.encode())
    (setup.state_folder / "logs").mkdir(mode=0o700, exist_ok=True)
    thread = threading.Thread(target=_keep_workers, args=(setup, given, have_joined, stopping))
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
        given.unlink(missing_ok=True)


def _keep_workers(
    setup: Setup, given: Path, have_joined: Callable[[], Collection[str]], stopping: threading.Event
) -> None:
    jobs, served, failures, due = set[str](), set[str](), 0, 0.0
    while not stopping.is_set():
        try:
            if joined := jobs.intersection(have_joined()) - served:
                served, failures = served | joined, 0
            ended = jobs - _queued(jobs).keys()
            never_joined, jobs, served = ended - served, jobs - ended, served - ended
            if never_joined:
                raise JobError(
                    f"job {min(never_joined)} ended before a worker joined. See {setup.state_folder}/logs."
                )
            while len(jobs) < setup.jobs and time.monotonic() >= due and not stopping.is_set():
                jobs.add(_submit(setup, given, *_worker_options(setup)))
                write_private(setup.state_folder / _WORKERS_FILE, " ".join(jobs).encode())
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


def _queued(jobs: Collection[str]) -> dict[str, str]:
    """Those that have not ended, with why they wait. By id, since a listing leaves hidden partitions out."""
    if not jobs:
        return {}
    try:
        listed = _slurm(
            "squeue", "--all", f"--jobs={','.join(jobs)}", "--states=all", "--noheader", "--format=%i %t %r"
        )
    except JobError as error:
        if "Invalid job id" not in str(error):  # Slurm has forgotten it.
            raise
        return {}
    rows = (line.split(maxsplit=2) for line in listed.splitlines())
    return {job: reason if state == "PD" else "" for job, state, reason in rows if state not in _ENDED}


def _words(directives: list[str]) -> list[str]:
    return [word for each in directives for word in shlex.split(each)]


def _slurm(*command: str, script: str = "") -> str:
    # These would filter the answer, or give a job the sizes of the one that submits it.
    ignored: tuple[str, ...] = (
        "SQUEUE_",
        "SCANCEL_",
        "SBATCH_ARRAY",
        "SBATCH_CLUSTERS",
        "SBATCH_MEM",
        "SBATCH_WAIT",
    )
    if "SLURM_JOB_ID" in os.environ:
        ignored += ("SLURM_",)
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
