"""The errors and warnings that Tallgrass raises."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TallgrassError(Exception):
    """The base of every error that Tallgrass raises on purpose."""

    def __str__(self) -> str:
        # A name in the user's data must not steer their terminal.
        return _CONTROL.sub(lambda match: repr(match[0])[1:-1], super().__str__())


class InputError(TallgrassError, ValueError):
    """The data or an argument can't be used as given."""


class MissingValue(InputError):
    """A cell that is needed is missing or infinite."""


class NoSuchColumn(InputError):
    """A name is that of no column."""


class StoreError(TallgrassError):
    """A job folder or store is damaged, belongs to something else, or no longer matches its input."""


class StorageFault(StoreError):
    """The storage failed, as opposed to being asked for the wrong thing."""


class Changed(StoreError):
    """The data or the code is no longer what some work was computed from."""


class OtherItems(Changed):
    """An item or a data set is not the one whose value is stored."""


class Unavailable(InputError, StoreError):
    """A path can't be opened. It may be mistyped, or only away, so this says nothing of the data."""


class JobError(TallgrassError):
    """A job failed, was cancelled, or lost its cluster."""


class JobCancelled(JobError):
    """Someone asked the job to stop."""


class ClusterLost(JobError):
    """The cluster went away under a job that was sound."""


class SchedulerSilent(JobError):
    """A set-up's scheduler is running, but does not answer."""


class JobTimeout(JobError, TimeoutError):
    """The job was still running when the wait for it ended."""


class ConvergenceWarning(UserWarning):
    """A tolerance was missed or a convergence verdict failed."""


class InputWarning(UserWarning):
    """A notice about the input, which leaves the result right."""


class ResumeWarning(UserWarning):
    """Stored work was used, or put aside, although something about the job differs."""


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(
        f"{purpose} needs packages that are not installed. "
        f'In the Tallgrass checkout, run: pip install ".[{extra}]"'
    )
