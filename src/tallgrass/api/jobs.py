"""`submit` and `Job`."""

import inspect
import numbers
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tallgrass.engine.executors import make_executor, open_client
from tallgrass.engine.executors.executor import ClientLike
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.dependencies import POLL_SECONDS, JobReference, folders_of, wait_for
from tallgrass.engine.jobs.loading import stored_result, verify
from tallgrass.engine.operation import Operation
from tallgrass.engine.progress import progress_bar
from tallgrass.engine.results.fields import Result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, JobError
from tallgrass.identity.identify import survey
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.manifest import manifest_or_backup
from tallgrass.store.status import Status, cancel, read_status
from tallgrass.store.values import ValueCodec

_CANCEL_SECONDS = 30


def submit(
    function: Callable[..., Any],
    /,
    *args: Any,
    after: "Job | Location | Sequence[Job | Location] | None" = None,
    priority: int | None = None,
    **options: Any,
) -> "Job":
    """Hand a call, such as `submit(tg.pca, "big.zarr", k=10, out=..., client=...)`, to a cluster.

    It returns once the arguments and the workers have passed their checks. From then on the cluster owns
    the job, and this process may end. An argument may be another job, or its field, as in `job["array"]`.

    Args:
        function: The operation.
        after: Other jobs, or their folders, that must have ended first.
        priority: The tasks of a job with a higher one go first. By default, 0.
    """
    if not isinstance(operation := getattr(function, "_operation", None), Operation):
        raise InputError(f"submit takes an operation such as tg.pca, then its arguments, not {function!r}.")
    if priority is not None and (not isinstance(priority, numbers.Real) or priority != priority):
        raise InputError(f"priority must be a number, such as 10, not {priority!r:.60}.")
    for name, given in (("after", after), ("priority", priority)):
        if given is not None and name in inspect.signature(function).parameters:
            raise InputError(
                f'"{name}" is a keyword of submit. Give that parameter of {function.__name__} another name.'
            )
    call = Call(function, operation.bind(*args, **options), folders_of(after), priority or 0)
    return submit_call(call, lambda is_planned: open_client(call.arguments["client"], detached=True))


def submit_call(call: Call, connect: Callable[[bool], AbstractContextManager[Any]]) -> "Job":
    """`connect` gives the client, once the call has passed its checks. It is told if that has a plan."""
    from tallgrass.engine.jobs.submit import submit, submit_after

    after = call.unfinished_jobs()
    if (out := call.arguments["out"] if after else call.options["out"]) is None:
        raise InputError("A submitted job lives in its folder, so it needs out (--out).")
    with connect(not after) as client:
        if client is None:
            raise InputError("A submitted job needs a cluster. Give client: an address, or a set-up's file.")
        if after:
            submit_after(call, after, client)
        else:
            submit(call, client)
    job = Job(out)
    job._values = (
        ValueCodec(survey((call.function, call.arguments)).classes, loaded=True) if after else call.values
    )
    return job


class Job(JobReference):
    """The job in a folder, from any process that can see it. It needs no connection to the cluster."""

    __iter__ = None

    def __init__(self, out: Location) -> None:
        self._folder = open_folder(out)
        self._values: ValueCodec | None = None
        require_manifest(self._folder, manifest_or_backup)
        super().__init__(self._folder.location)

    def __getitem__(self, name: str | list[str]) -> JobReference:
        """A field of the result, as an argument of another job. The job need not have ended."""
        if not isinstance(name, str | list):
            raise InputError(f'A job\'s field goes by its name, as in job["scores"], not {name!r:.60}.')
        return JobReference(self._out, name)

    def status(self) -> Status:
        """`.state` is waiting, running, done, failed, cancelled or, if nobody is at it, interrupted."""
        return read_status(self._folder)

    def result(self, timeout: float | None = None, *, progress: bool | None = None) -> Any:
        """Wait for the result. Raises `JobError` if the job ends without one, or at the timeout."""
        return self._wait(timeout, progress)._deliver()

    def cancel(self) -> None:
        """Stop the job, and wait until it has stopped. Finished work is kept.

        Raises `JobError` if its owner has not answered in 30 seconds.
        """
        deadline = time.monotonic() + _CANCEL_SECONDS
        while cancel(self._folder):
            if time.monotonic() > deadline:
                raise JobError(
                    f"The job in {self._out} may still be running: the process that owns it has not answered "
                    f"in {_CANCEL_SECONDS} s. Unless it is dead, it will stop once it sees the request."
                )
            time.sleep(POLL_SECONDS)

    def verify(self, *, client: ClientLike = None, progress: bool | None = None) -> list[str]:
        """Read all that is stored, and give a sentence for each damaged object."""
        with open_client(client) as connected, progress_bar("verify", progress) as callback:
            step = Run(make_executor(connected), None, callback).begin_step("verify")
            return verify(step, self._folder, require_manifest(self._folder, manifest_or_backup))

    def _wait(self, timeout: float | None, progress: bool | None) -> Result:
        wait_for(self._folder, timeout, progress)
        return stored_result(self._folder.location, self._values)
