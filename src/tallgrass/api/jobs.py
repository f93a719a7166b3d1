"""`submit` and `Job`."""

import inspect
import numbers
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tallgrass.engine.executors.clients import open_client, open_executor
from tallgrass.engine.executors.executor import ClientLike
from tallgrass.engine.executors.progress import progress_bar
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.following import POLL_SECONDS, wait_for
from tallgrass.engine.jobs.loading import stored_result, verify
from tallgrass.engine.jobs.order import Order, Promise, folders_of
from tallgrass.engine.operation import operation_of
from tallgrass.engine.steps.step import Steps
from tallgrass.errors import ConvergenceWarning, InputError, warn_of_input
from tallgrass.identity.identify import survey
from tallgrass.store.claims import LIVE
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.manifest import manifest_or_spare
from tallgrass.store.results import Result
from tallgrass.store.status import Status, cancel, read_status
from tallgrass.store.values import Values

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
        priority: The tasks of a job with a higher one go first. Jobs with the same take turns. By default, 0.
    """
    if (operation := operation_of(function)) is None:
        raise InputError(f"submit takes an operation such as tg.pca, then its arguments, not {function!r}.")
    if priority is not None and (not isinstance(priority, numbers.Real) or priority != priority):
        raise InputError(f"priority must be a number, such as 10, not {priority!r:.60}.")
    for name, given in (("after", after), ("priority", priority)):
        if given is not None and name in inspect.signature(function).parameters:
            raise InputError(
                f'"{name}" is a keyword of submit. Give that parameter of {operation.name} another name.'
            )
    order = Order(function, operation.bind(*args, **options), folders_of(after), priority or 0)
    return submit_order(order, lambda call: open_client(order.arguments["client"], detached=True))


def submit_order(order: Order, connect: Callable[[Call | None], AbstractContextManager[Any]]) -> "Job":
    """`connect` gives the client, once the arguments have passed what checks they can."""
    from tallgrass.engine.jobs import submission

    after = order.outstanding()
    call = None if after else order.call()
    if (out := call.job.get("out") if call else order.arguments["out"]) is None:
        raise InputError("A submitted job lives in its folder, so it needs out (--out).")
    with connect(call) as client:
        if client is None:
            raise InputError("A submitted job needs a cluster. Give client: an address, or a set-up's file.")
        submission.submit(call, client) if call else submission.submit_after(order, after, client)
    job = Job(out)
    job._values = (
        call.plan.values if call else Values(survey((order.function, order.arguments)).classes, loaded=True)
    )
    return job


class Job(Promise):
    """The job in a folder, from any process that can see it. It needs no connection to the cluster."""

    __iter__ = None

    def __init__(self, out: Location) -> None:
        self._folder = open_folder(out)
        self._values: Values | None = None
        require_manifest(self._folder, manifest_or_spare)
        super().__init__(self._folder.location)

    def __getitem__(self, name: str | list[str]) -> Promise:
        """A field of the result, as an argument of another job. The job need not have ended."""
        if not isinstance(name, str | list):
            raise InputError(f'A job\'s field goes by its name, as in job["scores"], not {name!r:.60}.')
        return Promise(self._out, name)

    def status(self) -> Status:
        """`.state` is waiting, running, done, failed, cancelled or, if nobody is at it, interrupted."""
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
        while self.status().state in LIVE and time.monotonic() < deadline:
            cancel(self._folder)
            time.sleep(POLL_SECONDS)

    def verify(self, *, client: ClientLike = None, progress: bool | None = None) -> list[str]:
        """Read all that is stored, and give a sentence for each damaged object."""
        with open_executor(client) as executor, progress_bar("verify", progress) as listener:
            step = Steps(executor, None, listener).begin("verify")
            return verify(step, self._folder, require_manifest(self._folder, manifest_or_spare))

    def _wait(self, timeout: float | None, progress: bool | None) -> Result:
        wait_for(self._folder, timeout, progress)
        warn_of_input(*require_manifest(self._folder).input_warnings)
        return stored_result(self._folder.location, self._values)
