"""The decorator that makes a function an operation, ours and the user's alike."""

import functools
import inspect
import numbers
import typing
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from tallgrass.blas import one_blas_thread
from tallgrass.data.read import Data, Missing, read
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.execution import execute
from tallgrass.engine.jobs.following import wait_for
from tallgrass.engine.jobs.order import Promise, promised_in, resolved
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.run import Run
from tallgrass.engine.users.planning import is_table_hint, plan_of
from tallgrass.errors import ConvergenceWarning, InputError
from tallgrass.store.job import open_folder

P = ParamSpec("P")
T = TypeVar("T")

_JOB_DEFAULTS = {
    "out": None,
    "client": None,
    "progress": None,
    "keep": (),
    "overwrite": False,
    "version": None,
}
# The keywords of every operation on tall data, which are those of `read`.
_READING = ("where", "missing", "variable")
_TALL = {"A", "data", "datasets", "source"}


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Plan[T]], /) -> Callable[P, T]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Run, ...], T], /) -> Callable[..., T]: ...


@overload
def operation(function: Callable[P, Plan[T]], /) -> Callable[P, T]: ...
@overload
def operation(function: Callable[Concatenate[Run, ...], T], /) -> Callable[..., T]: ...
@overload
def operation(*, grows: Sequence[str] = ()) -> _Decorator: ...
def operation(function: Callable[..., Any] | None = None, /, *, grows: Sequence[str] = ()) -> Any:
    """Make a job of a function whose first parameter is a `Run`.

    The caller leaves the run out, and may add the keywords of a job. A parameter that is annotated as a
    `Table` takes any data.

    Args:
        function: It takes its steps through the run, and returns a value.
        grows: The arguments that may be larger in a later call, which then carries the job on.
    """
    if function is None:
        return functools.partial(operation, grows=grows)
    return Operation(function, (grows,) if isinstance(grows, str) else tuple(grows)).public()


class Operation:
    """A function that returns a `Plan` checks its arguments and chooses its method, and takes no `Run`.

    Any other is the work itself, and gets a plan that only opens its tables.
    """

    def __init__(
        self, function: Callable[..., Any], grows: tuple[str, ...] = (), name: str | None = None
    ) -> None:
        if not inspect.isfunction(function):
            raise InputError(
                f"operation decorates a function, not {function!r:.60}. Write grows= by its name."
            )
        self._function, self.grows, self.name = function, grows, name or function.__name__
        self._read_signature()

    def public(self) -> Callable[..., Any]:
        @functools.wraps(self._function)
        def public(*args: Any, **kwargs: Any) -> Any:
            arguments = self.bind(*args, **kwargs)
            for out in promised_in(arguments):
                wait_for(open_folder(out), progress=arguments["progress"])
            result = execute(self.plan(resolved(arguments, self.tables)))
            if doubt := result._warning():
                warnings.warn(doubt, ConvergenceWarning, stacklevel=2)
            return result._delivered()

        helps = [
            line
            for owner, names in ((read, self.reading_keywords), (JobOptions, self._job_keywords))
            for line in inspect.cleandoc(owner.__doc__ or "").splitlines()
            if line.startswith(tuple(f"    {name}:" for name in names))
        ]
        text = inspect.cleandoc(self._function.__doc__ or "")
        public.__doc__ = "\n".join([text, *([] if "\nArgs:" in text else ["", "Args:"]), *helps])
        vars(public).update(__signature__=self._signature, _operation=self)
        return public

    def call(self, /, *args: Any, **kwargs: Any) -> Call:
        return self.plan(self.bind(*args, **kwargs))

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every argument by its name, checked as far as that needs no data."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = _checked(self._signature.parameters[name], value)
        bound.apply_defaults()
        return bound.arguments

    def plan(self, given: dict[str, Any]) -> Call:
        bound = inspect.BoundArguments(self._signature, dict(given))
        job: Any = {name: bound.arguments[name] for name in _JOB_DEFAULTS}
        if not isinstance(job["version"], str | int | None):
            raise InputError(f'version must be text, such as "2", not {job["version"]!r:.60}.')
        for name in self._job_keywords:
            del bound.arguments[name]
        # A table is known by how it is read, so these are no arguments of the job.
        reading = {name: bound.arguments.pop(name) for name in self.reading_keywords}
        if any(
            each is not None and not (name == "missing" and each == "error") for name, each in reading.items()
        ):
            for name in self.tables:
                data = bound.arguments[name]
                bound.arguments[name] = None if data is None else read(data, **reading)
        with one_blas_thread():
            if self._delivers is None:
                plan = plan_of(self._function, bound, self.grows, job)
            else:
                plan = self._function(*bound.args, **bound.kwargs, **{n: job[n] for n in self._job_keywords})
        # Data is known by the plan's tables, and code by its identity.
        given = {
            name: each for name, each in bound.arguments.items() if name not in {*self._data, *plan.code}
        }
        arguments = (given if self._delivers else {}) | dict(plan.arguments)
        unset: dict[str, bool | None] = {
            name: each.default
            for name, each in self._signature.parameters.items()
            if each.default is None or (each.default is False and name in arguments)
        }
        return Call(
            self.name,
            plan.kind or self._delivers,
            self.grows,
            plan,
            arguments,
            job | (plan.job or {}),
            unset,
        )

    def _read_signature(self) -> None:
        written = inspect.signature(self._function)
        returned = self._hint(written.return_annotation)
        self._delivers: Any = typing.get_args(returned)[0] if typing.get_origin(returned) is Plan else None
        own = [each.replace(annotation=self._hint(each.annotation)) for each in written.parameters.values()]
        self._data = {each.name for each in own if _is_data(each.annotation)}
        if self._delivers is None:
            _require_run_first(self.name, own)
            own = own[1:]
        else:
            hints = typing.get_type_hints(self._function)
            own = [
                each.replace(annotation=hints[each.name]) for each in own if each.kind is not each.VAR_KEYWORD
            ]
        names = {each.name for each in own}
        if self._delivers is None and (unknown := set(self.grows) - names):
            raise InputError(f'grows names "{min(unknown)}", which is no parameter of {self.name}.')
        kinds = typing.get_type_hints(JobOptions)
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kinds[name])
            for name, default in _JOB_DEFAULTS.items()
            if name not in names
        ]
        self._job_keywords = [each.name for each in shared]
        if self._delivers is None:
            self.tables = [each.name for each in own if is_table_hint(each.annotation)]
        else:
            self.tables = [each.name for each in own if each.name in self._data & _TALL]
        self.paths = [
            each.name
            for each in own
            if each.name in self.tables
            or (
                self._delivers
                and each.name != "out"
                and (each.annotation is Any or "PathLike" in str(each.annotation))
            )
        ]
        self.reading_keywords = [name for name in _READING if self.tables and name not in names]
        readers = inspect.signature(read).parameters
        shared = [
            *(readers[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in self.reading_keywords),
            *shared,
        ]
        self._signature = inspect.Signature(
            sorted([*own, *shared], key=lambda each: each.kind), return_annotation=self._delivers or returned
        )

    def _hint(self, annotation: Any) -> Any:
        """Text that names something unknown, such as a local class, stays text."""
        if isinstance(annotation, str):
            with suppress(NameError, AttributeError):
                return eval(annotation, inspect.unwrap(self._function).__globals__)
        return annotation

    def _identity(self) -> object:
        return self._function


def operation_of(function: object) -> Operation | None:
    found = getattr(function, "_operation", None)
    return found if isinstance(found, Operation) else None


def _require_run_first(name: str, parameters: list[inspect.Parameter]) -> None:
    first = parameters[0] if parameters else None
    if (
        first is None
        or first.kind > first.POSITIONAL_OR_KEYWORD
        or not (first.annotation is first.empty or "Run" in str(first.annotation) or first.name == "run")
    ):
        raise InputError(
            f"The first parameter of {name} must be the run, as in def {name}(run: tg.Run, ...)."
        )
    for each in parameters[1:]:
        if each.name in _JOB_DEFAULTS:
            raise InputError(
                f'"{each.name}" is a keyword of every job. Give that parameter of {name} another name.'
            )


def _is_data(hint: Any) -> bool:
    return any(each in (Data, Missing) for each in (hint, *typing.get_args(hint)))


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    """A choice may be given in capitals, as cov="HC1"."""
    name, hint = parameter.name, parameter.annotation
    if isinstance(value, Promise):
        return value
    if typing.get_origin(hint) is typing.Literal and value not in typing.get_args(hint):
        if isinstance(value, str) and value.lower() in typing.get_args(hint):
            return value.lower()
        choices = ", ".join(f'"{choice}"' for choice in typing.get_args(hint))
        raise InputError(f"{name} must be one of {choices}, not {value!r}.")
    is_seed = isinstance(value, numbers.Integral) and int(value) >= 0
    if name == "seed" and not (is_seed or (value is None and parameter.default is None)):
        raise InputError(f"seed must be a whole number, 0 or more, not {value!r}.")
    return value
