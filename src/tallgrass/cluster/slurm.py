"""A cluster on Slurm. The scheduler is a job of its own, which keeps the workers' jobs submitted."""

import asyncio
import itertools
import logging
import os
import shlex
import subprocess
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_bytes

from tallgrass.cluster.certificates import pem_files, security, write_private
from tallgrass.cluster.local import SETTINGS
from tallgrass.cluster.setup import Setup
from tallgrass.errors import JobError, missing_extra

_CHECK_SECONDS = 10


def start_scheduler_job(setup: Setup, command: str, node: str, log: Path, ready: str) -> str:
    """Submit the command with `node` as its input. Gives its log, once that says `ready`."""
    _job_class()
    given = setup.state_folder / "node.json"
    write_private(given, node.encode())
    log.write_text("")
    options = [
        *("--parsable", "--no-requeue", "--job-name=tallgrass-scheduler", "--ntasks=1"),
        f"--time={setup.scheduler_walltime}",
        f"--mem={parse_bytes(setup.scheduler_memory) >> 20}M",
        f"--output={log}",
        *itertools.chain.from_iterable(map(shlex.split, setup.directives)),
    ]
    script = f"#!/usr/bin/env bash\n{command} < {shlex.quote(str(given))}\n"
    job = _slurm("sbatch", *options, script=script).strip().partition(";")[0]
    try:
        for check in itertools.count(1):
            if ready in log.read_text():
                break
            if check % 10 == 0 and not _queued([job]):
                raise JobError(f"The scheduler's Slurm job {job} ended at once. See {log}.")
            if check == 20:
                logging.getLogger("tallgrass").warning(
                    "Waiting for Slurm to start the scheduler's job %s.", job
                )
            time.sleep(0.25)
    except BaseException:
        _slurm("scancel", job)
        raise
    finally:
        given.unlink()
    return log.read_text()


async def keep_workers(setup: Setup, address: str, stack: AsyncExitStack) -> None:
    """Replace each job that ends, whether by its time limit or its node's death."""
    jobs: list[Any] = []

    async def cancel_all() -> None:
        await asyncio.gather(*(job.close() for job in jobs))

    stack.push_async_callback(cancel_all)
    # Slurm would apply this job's own sizes to the jobs that it submits.
    for name in [name for name in os.environ if name.startswith("SLURM_") and name != "SLURM_CONF"]:
        del os.environ[name]
    numbers = itertools.count()
    while True:
        try:
            live = await asyncio.to_thread(_queued, [job.job_id for job in jobs])
            jobs[:] = [job for job in jobs if job.job_id in live]
            while len(jobs) < setup.jobs:
                job = _worker_job(setup, address, next(numbers))
                await job.start()
                jobs.append(job)
        except (JobError, RuntimeError) as error:
            logging.getLogger("tallgrass").warning("Slurm gave no workers, and is asked again: %s", error)
        await asyncio.sleep(_CHECK_SECONDS)


def _worker_job(setup: Setup, address: str, number: int) -> Any:
    assert setup.workers and setup.memory
    secured = security(pem_files(setup.certificate_folder, "worker"), "worker") if setup.encrypted else None
    settings = dask.config.serialize(dask.config.merge(*map(_nested, SETTINGS.items())))
    return _job_class()(
        scheduler=address,
        name=f"slurm-{number}",
        job_name="tallgrass-workers",
        cores=setup.workers,
        processes=setup.workers,
        memory=f"{setup.workers * parse_bytes(setup.memory)}B",
        walltime=setup.walltime,
        interface=setup.interface,
        python=shlex.quote(setup.python),
        security=secured,
        protocol="tls://" if secured else None,
        log_directory=str(setup.state_folder / "logs"),
        job_extra_directives=setup.directives,
        job_script_prologue=[*setup.prologue, f"export DASK_INTERNAL_INHERIT_CONFIG={settings}"],
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )


def _nested(setting: tuple[str, Any]) -> Any:
    name, value = setting
    for key in reversed(name.split(".")):
        value = {key: value}
    return value


def _job_class() -> Any:
    try:
        from dask_jobqueue.slurm import SLURMJob
    except ImportError:
        raise missing_extra("Slurm", "cluster") from None
    return SLURMJob


def _queued(jobs: Iterable[str]) -> set[str]:
    """Those that are pending or running."""
    return set(jobs) & set(_slurm("squeue", "--me", "--noheader", "--states=PD,CF,R", "--format=%i").split())


def _slurm(*command: str, script: str = "") -> str:
    try:
        return subprocess.run(command, input=script, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise JobError(f"{command[0]} is not installed. Start a Slurm set-up on a login node.") from None
    except subprocess.CalledProcessError as error:
        raise JobError(f"{command[0]} failed: {error.stderr.strip()}") from None
