"""`submit` and `Job`."""

import time
import warnings
from collections.abc import Callable
from typing import Any

from tallgrass.engine.executors.clients import open_client, open_executor
from tallgrass.engine.executors.executor import ClientLike
from tallgrass.engine.executors.progress import progress_bar
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.loading import stored_result, verify
from tallgrass.engine.operation import operation_of
from tallgrass.engine.steps.step import Steps
from tallgrass.errors import ConvergenceWarning, InputError, JobCancelled, JobError, JobTimeout, warn_of_input
from tallgrass.store.claims import BEAT_SECONDS, Activity
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.manifest import manifest_or_spare
from tallgrass.store.results import Result
from tallgrass.store.status import Status, cancel, read_status
from tallgrass.store.values import Values

_POLL_SECONDS = 0.25
# Heartbeats come back a little later than the storage that they could not reach.
_GRACE_SECONDS = 5 * BEAT_SECONDS
_CANCEL_SECONDS = 30


def submit(function: Callable[..., Any], /, *args: Any, **options: Any) -> "Job":
    """Hand a call, such as `submit(tg.pca, "big.zarr", k=10, out=..., client=...)`, to a cluster.

    It returns once the arguments and the workers have passed their checks. From then on the cluster owns
    the job, and this process may end.
    """
    if (operation := operation_of(function)) is None:
        raise InputError(f"submit takes an operation such as tg.pca, then its arguments, not {function!r}.")
    return submit_call(operation.call(*args, **options))


def submit_call(call: Call) -> "Job":
    from tallgrass.engine.jobs import submission

    out = call.job.get("out")
    if out is None:
        raise InputError("A submitted job lives in its folder, so it needs out (--out).")
    with open_client(call.job.get("client"), detached=True) as client:
        if client is None:
            raise InputError("A submitted job needs a cluster. Give client: an address, or a set-up's file.")
        submission.submit(call, client)
    job = Job(out)
    job._values = call.plan.values
    return job


class Job:
    """The job in a folder, from any process that can see it. It needs no connection to the cluster."""

    def __init__(self, out: Location) -> None:
        self._folder = open_folder(out)
        self._values: Values | None = None
        require_manifest(self._folder, manifest_or_spare)

    def __repr__(self) -> str:
        return f"Job({self._folder.location!r})"

    def status(self) -> Status:
        """`.state` is running, done, failed, cancelled, or interrupted where nobody is working on it."""
        return read_status(self._folder)

    def result(self, timeout: float | None = None, *, progress: bool | None = None) -> Any:
        """Wait for the result. Raises `JobError` if the job ends without one, or at the timeout."""
        result = self._wait(timeout, progress)
        if doubt := result._warning():
            warnings.warn(doubt, ConvergenceWarning, stacklevel=2)
        return result._delivered()

    def cancel(self) -> None:
        """Stop the job, and wait until it has stopped. Finished work is kept."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self.status().state == "running" and time.monotonic() < deadline:
            cancel(self._folder)
            time.sleep(_POLL_SECONDS)

    def verify(self, *, client: ClientLike = None, progress: bool | None = None) -> list[str]:
        """Read all that is stored, and give a sentence for each damaged object."""
        with open_executor(client) as executor, progress_bar("verify", progress) as listener:
            step = Steps(executor, None, listener).begin("verify")
            return verify(step, self._folder, require_manifest(self._folder, manifest_or_spare))

    def _wait(self, timeout: float | None, progress: bool | None) -> Result:
        began, seen_running, status = time.monotonic(), None, self.status()
        with progress_bar(status.operation, progress) as listener:
            while status.state == "running" or (
                status.state == "interrupted"
                and seen_running
                and time.monotonic() - seen_running < _GRACE_SECONDS
            ):
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise JobTimeout(
                        f"The job in {self._folder.location} is still running after {timeout} s."
                    )
                listener(Activity(status.step, status.done, status.total, figures=status.figures))
                time.sleep(_POLL_SECONDS)
                status, was = self.status(), status.state
                seen_running = time.monotonic() if was == "running" else seen_running
        if status.state != "done":
            kind = JobCancelled if status.state == "cancelled" else JobError
            raise kind(f"The job in {self._folder.location} has no result.\n{status}")
        warn_of_input(*require_manifest(self._folder).input_warnings)
        return stored_result(self._folder.location, self._values)
