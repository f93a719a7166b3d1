"""The errors and the warning that Tallgrass raises."""


class TallgrassError(Exception):
    """The base of every error that Tallgrass raises on purpose."""


class InputError(TallgrassError, ValueError):
    """The data or an argument can't be used as given."""


class StoreError(TallgrassError):
    """A job folder or store is damaged, belongs to something else, or no longer matches its input."""


class StorageFault(StoreError):
    """The storage failed, as opposed to being asked for the wrong thing."""


class JobError(TallgrassError):
    """A job failed, was cancelled, or lost its cluster."""


class ConvergenceWarning(UserWarning):
    """A tolerance was missed or a convergence verdict failed."""
