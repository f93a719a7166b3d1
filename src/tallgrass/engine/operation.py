"""How a function becomes an operation: the keywords of a job, and the checks of its arguments."""

import functools
import inspect
import numbers
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from tallgrass.blas import one_blas_thread
from tallgrass.data.read import Data, Missing, read
from tallgrass.engine.jobs.call import OPTION_DEFAULTS, Call, Parameters
from tallgrass.engine.jobs.dependencies import JobReference, referenced_jobs, wait_for
from tallgrass.engine.jobs.execute import execute
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import ClusterLost, InputError, StorageFault
from tallgrass.store.job import open_folder

P = ParamSpec("P")
T = TypeVar("T")

# The keywords of every operation on tall data, which are those of `read`.
_READING = ("where", "missing", "variable")
# Of our own operations, the parameters that take it.
_TALL = ("A", "data", "datasets", "source")


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, Plan[T]], /) -> Callable[P, T]: ...


@overload
def operation(function: Callable[P, Plan[T]], /, *, name: str | None = None) -> Callable[P, T]: ...
@overload
def operation(*, grows: Sequence[str]) -> _Decorator: ...
def operation(function: Any = None, /, *, grows: Sequence[str] = (), name: str | None = None) -> Any:
    """Make one of our own operations, of a function that checks its arguments and returns a `Plan`.

    The arguments in `grows` may be larger in a later call, which then carries the job on.
    """
    if function is None:
        return functools.partial(operation, grows=grows)
    hints = typing.get_type_hints(function)
    (kind,) = typing.get_args(hints["return"])
    own = [
        each.replace(annotation=hints[each.name])
        for each in inspect.signature(function).parameters.values()
        if each.kind is not each.VAR_KEYWORD
    ]
    data = {
        name for name, hint in typing.get_type_hints(function, include_extras=True).items() if _is_data(hint)
    }
    tables = [each.name for each in own if each.name in data and each.name in _TALL]
    paths = [each.name for each in own if each.name in tables or _may_be_path(each)]

    def make_plan(bound: inspect.BoundArguments, options: dict[str, Any]) -> Plan[Any]:
        plan: Plan[Any] = function(*bound.args, **bound.kwargs, **options)
        # Data is known by the plan's tables, and code by its identity.
        given = {key: each for key, each in bound.arguments.items() if key not in {*data, *plan.code.objects}}
        return replace(plan, arguments=given | dict(plan.arguments), kind=plan.kind or kind)

    parameters = Parameters(
        name or function.__name__, tuple(grows), tables, paths, _defaults_that_are_off(own)
    )
    return Operation(
        function, parameters, inspect.Signature(own, return_annotation=kind), make_plan
    ).as_function()


@dataclass(frozen=True)
class Operation:
    """`make_plan` takes the arguments of the `own` signature, and the job's other keywords."""

    function: Callable[..., Any]
    parameters: Parameters
    own: inspect.Signature
    make_plan: Callable[[inspect.BoundArguments, dict[str, Any]], Plan[Any]]

    @functools.cached_property
    def reading_keywords(self) -> list[str]:
        return [name for name in _READING if self.parameters.tables and name not in self.own.parameters]

    @functools.cached_property
    def job_keywords(self) -> list[str]:
        return [name for name in OPTION_DEFAULTS if name not in self.own.parameters]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        keyword, kinds = inspect.Parameter.KEYWORD_ONLY, typing.get_type_hints(JobOptions)
        readers = inspect.signature(read).parameters
        added = [readers[name].replace(kind=keyword) for name in self.reading_keywords]
        for name in self.job_keywords:
            added.append(
                inspect.Parameter(name, keyword, default=OPTION_DEFAULTS[name], annotation=kinds[name])
            )
        return self.own.replace(
            parameters=sorted([*self.own.parameters.values(), *added], key=lambda each: each.kind)
        )

    def as_function(self) -> Callable[..., Any]:
        @functools.wraps(self.function)
        def public(*args: Any, **kwargs: Any) -> Any:
            call = Call(public, self.bind(*args, **kwargs))
            try:
                for out in referenced_jobs(call.arguments):
                    wait_for(open_folder(out), progress=call.arguments["progress"])
                return execute(call, call.arguments["client"])._deliver()
            except (StorageFault, ClusterLost) as error:
                # The sentence says all, and the way there is none of the caller's doing.
                raise error.with_traceback(None) from None

        helps = [
            line
            for owner, names in ((read, self.reading_keywords), (JobOptions, self.job_keywords))
            for line in inspect.cleandoc(owner.__doc__ or "").splitlines()
            if line.startswith(tuple(f"    {name}:" for name in names))
        ]
        text = inspect.cleandoc(self.function.__doc__ or "")
        public.__doc__ = "\n".join([text, *([] if "\nArgs:" in text else ["", "Args:"]), *helps])
        vars(public).update(__signature__=self.signature, _operation=self)
        return public

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every argument by its name, checked as far as that needs no data."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.parameters.operation}() {error}") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = _check_argument(self.signature.parameters[name], value)
        bound.apply_defaults()
        return bound.arguments

    def plan(self, arguments: dict[str, Any]) -> Plan[Any]:
        own = {name: each for name, each in arguments.items() if name in self.own.parameters}
        # A table is known by how it is read, so these are no arguments of the job.
        reading = {name: arguments[name] for name in self.reading_keywords}
        if any(each is not None and (name != "missing" or each != "error") for name, each in reading.items()):
            own |= {
                name: read(own[name], **reading) for name in self.parameters.tables if own[name] is not None
            }
        with one_blas_thread():
            options = {name: arguments[name] for name in self.job_keywords}
            return self.make_plan(inspect.BoundArguments(self.own, own), options)

    def _identity(self) -> object:
        return self.function


def _defaults_that_are_off(parameters: Sequence[inspect.Parameter]) -> dict[str, Any]:
    """A stored job that lacks one of these arguments is from before it, and so had it off."""
    return {each.name: each.default for each in parameters if each.default in (None, 0)}


def _is_data(hint: Any) -> bool:
    return any(each in (Data, Missing) for each in (hint, *typing.get_args(hint)))


def _may_be_path(parameter: inspect.Parameter) -> bool:
    return parameter.name != "out" and (
        parameter.annotation is Any or "PathLike" in str(parameter.annotation)
    )


def _check_argument(parameter: inspect.Parameter, value: Any) -> Any:
    """A choice may be given in capitals, as cov="HC1"."""
    name, hint = parameter.name, parameter.annotation
    if isinstance(value, JobReference):
        return value
    if typing.get_origin(hint) is typing.Literal and value not in typing.get_args(hint):
        if isinstance(value, str) and value.lower() in typing.get_args(hint):
            return value.lower()
        choices = ", ".join(f'"{choice}"' for choice in typing.get_args(hint))
        raise InputError(f"{name} must be one of {choices}, not {value!r}.")
    if name == "version" and not isinstance(value, str | int | None):
        raise InputError(f'version must be text, such as "2", not {value!r:.60}.')
    if name == "seed" and not (value is None and parameter.default is None):
        if not isinstance(value, numbers.Integral) or int(value) < 0:
            raise InputError(f"seed must be a whole number, 0 or more, not {value!r}.")
        return int(value)
    return value
