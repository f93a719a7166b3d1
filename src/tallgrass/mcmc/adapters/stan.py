"""Stan programs, through BridgeStan's interface: interpreted by stanli, or compiled by BridgeStan itself."""

import functools
import json
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import bridgestan
import numpy as np
import stanio
import stanli
import xxhash

from tallgrass.errors import InputError, JobError
from tallgrass.mcmc.adapters.base import Adapter, Dataset, Draws, ModelOfData, check_init, require_unknowns
from tallgrass.mcmc.constraints import Array, real
from tallgrass.mcmc.layout import Variable
from tallgrass.store.remote import as_path

_LOG_LIK = "log_lik"
# BridgeStan gives every exception as text. These are the forms of Stan's domain errors, which reject a point.
_DOMAIN_ERROR = re.compile(
    r", but must (not )?be |not (a valid|symmetric|positive|lower triangular)|sum to zero|or negative integer"
    r"|Undefined transformed parameter|Error in function boost|Failed to integrate|failed with error flag"
    r"|(did|does) not converge|exceeds .*relative.tolerance|maximum number of iterations|function tolerance"
)
_HOW_TO_REJECT = 'If the point should only have no density, write reject("x is ", x, ", but must be ...").'
_THROW = re.compile(r'\b(reject|fatal_error)\s*\(((?:"[^"]*"|[^";])*);')
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(r'^\s*#include\s+(?:"([^"]+)"|<?([^\s>]+)>?)', re.MULTILINE)
_DERIVES = re.compile(r"(transformed\s+parameters|generated\s+quantities)\s*\{\s*[^\s}]")

# For a library that was compiled without STAN_THREADS.
_turn = threading.Lock()


class Program(NamedTuple):
    """`code` is stanli's compiled form, with all the includes in it, or with no `version` a library."""

    label: str
    text: str
    code: bytes
    version: str

    @classmethod
    def read(cls, given: Any) -> "Program":
        is_text = isinstance(given, str) and "{" in given
        label = "The Stan program" if is_text else str(given)
        if label.endswith(".so"):
            return cls(label, "", _read_file(given), "")
        text = given if is_text else _read_file(given).decode("utf-8-sig", "replace")
        path = as_path("model.stan" if is_text else given)
        folder = path.parent if isinstance(path, Path) else None
        try:
            code = stanli.stan_to_mir(text, folder)
        except RuntimeError as error:
            raise InputError(f"{label} does not compile. {error}".strip()) from None
        return cls(label, _expand(text, folder), code.encode(), stanli.__version__)

    def digest(self) -> str:
        return f"{self.version} {xxhash.xxh3_128_hexdigest(self.code)}"

    def is_rejection(self, message: str) -> bool:
        """Any other error is a mistake, which Stan's own sampler ends on too."""
        for kind, pattern in _find_throws(self.text):
            if pattern.search(message):
                return kind == "reject"
        return bool(_DOMAIN_ERROR.search(message))

    def load(self, data: str) -> Any:
        if not self.version:
            # A copy, since a process that has loaded a file of some name never sees it change.
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "model.so")).write_bytes(self.code)
                return bridgestan.StanModel(path, data, warn=False)
        if stanli.__version__ != self.version:
            raise JobError(f"A worker has stanli {stanli.__version__}. Install {self.version} there.")
        return stanli.bridgestan_model(mir=self.code.decode(), data=data)


class StanAdapter(Adapter):
    libraries = 60_000_000

    def __init__(self, program: Program, data: Any) -> None:
        self._program, self._data = program, _as_json(data)
        self._digest = f"{program.digest()} {xxhash.xxh3_128_hexdigest(self._data.encode())}"
        self.logp, self.logp_and_grad = self._logp, self._logp_and_grad
        with self._borrow() as stan:
            size, self._coordinates = stan.param_unc_num(), stan.param_unc_names()
            require_unknowns(range(size))
            self.latent = list(stanio.parse_header(",".join(stan.param_names())))
            self._columns = stanio.parse_header(",".join(stan.param_names(include_tp=True, include_gq=True)))
        if len(self._columns) == len(self.latent) and _DERIVES.search(program.text):
            self._require_derived()
        for name, each in self._columns.items():
            if each.type.name != "SCALAR":
                raise InputError(
                    f'"{name}" is a {each.type.name.lower()}. Declare its parts as real numbers.'
                )
        self.params = {"x": real(size)}
        self.variables = {name: Variable(each.dimensions) for name, each in self._columns.items()}
        self.terms = [_LOG_LIK] if _LOG_LIK in self.variables else []

    def name_coordinates(self) -> list[str]:
        return list(self._coordinates)

    def evaluate(self, position: Array, names: Sequence[str], seeds: Array) -> list[Array]:
        derives = not set(names) <= set(self.latent)
        with self._borrow("fails at a draw") as stan:
            rows = [
                stan.param_constrain(point, include_tp=derives, include_gq=derives, rng=stan.new_rng(seed))
                for point, seed in zip(np.ascontiguousarray(position.T), seeds.tolist(), strict=True)
            ]
        return [self._columns[name].extract_reshape(np.array(rows)) for name in names]

    def unconstrain(self, init: Any) -> Array:
        values = check_init(init, self.variables)
        for name, each in values.items():
            if each.shape != (shape := self.variables[name].shape):
                raise InputError(f'init has shape {each.shape} for "{name}". Give it shape {shape}.')
        if lacking := [name for name in self.latent if name not in values]:
            # Not quite at 0, where a unit vector has no direction.
            first = self.evaluate(self.initial_point[:, None] + 1e-8, lacking, np.zeros(1, int))
            values |= {name: each[0] for name, each in zip(lacking, first, strict=True)}
        return super().unconstrain(self._find_point(values, "refuses init"))

    def find_terms(self, values: Draws, /, **data: Array) -> list[Array]:
        point = self._find_point(values, "fails at a draw")
        # A log_lik may be simulated, and its errors must differ from draw to draw.
        seed = xxhash.xxh32_intdigest(point.tobytes())
        return [self.evaluate(point[:, None], self.terms, np.array([seed]))[0][0]]

    def _find_point(self, values: Draws, fault: str) -> Array:
        flat = [np.ravel(values[name], "F") for name in self.latent]
        with self._borrow(fault) as stan:
            return stan.param_unconstrain(np.concatenate(flat, dtype=float))

    def require_density(self, point: Array) -> None:
        with self._borrow("has no density at any start") as stan:
            stan.log_density_gradient(point)

    def _identity(self) -> object:
        return self._digest

    def _logp(self, point: Array) -> float:
        return float(self._logp_and_grad(point[:, None])[0][0])

    def _logp_and_grad(self, position: Array) -> tuple[Array, Array]:
        points = np.array(position.T, float, order="C")
        logp, grad = np.full(len(points), -np.inf), np.zeros(points.shape)
        # BridgeStan takes longer to check a NumPy array than a small model takes to compute.
        rows, slopes = np.ctypeslib.as_ctypes(points), np.ctypeslib.as_ctypes(grad)
        with self._borrow("fails") as stan:
            for at in np.flatnonzero(np.isfinite(points).all(axis=1)).tolist():
                try:
                    logp[at] = stan.log_density_gradient(rows[at], out=slopes[at])[0]
                except RuntimeError as error:
                    if not self._program.is_rejection(str(error)):
                        raise RuntimeError(f"{str(error).strip()}\n{_HOW_TO_REJECT}") from None
                    grad[at] = 0
        return logp, np.ascontiguousarray(grad.T)

    @contextmanager
    def _borrow(self, fault: str = "can't take its data") -> Iterator[Any]:
        """A loaded model serves one thread at a time. Its errors are those of the user's input."""
        idle = _idle_models(self._digest)
        try:
            try:
                stan, turn = idle.pop()
            except IndexError:
                stan = self._program.load(self._data)
                turn = nullcontext() if "STAN_THREADS=true" in stan.model_info() else _turn
            with turn:
                yield stan
        except (RuntimeError, OSError) as error:
            raise InputError(f"{self._program.label} {fault}: {error}") from None
        idle.append((stan, turn))

    def _require_derived(self) -> None:
        """stanli goes on without those that it can't compute, and only warns."""
        with warnings.catch_warnings(record=True, action="always") as found:
            stanli.Model(mir=self._program.code.decode(), data=self._data)
        for each in (each for each in found if "unavailable" in str(each.message)):
            raise InputError(
                f"{self._program.label} has transformed parameters or generated quantities that stanli can't "
                f"compute. Compile it with BridgeStan, and give the .so file. {each.message}"
            )


class StanOfData(ModelOfData):
    in_jax = is_python = False

    def __init__(self, program: Program) -> None:
        self._program, self._sizes = program, _find_declarations(program.text)
        super().__init__(list(self._sizes) or None, [], False)

    def check_data(self, data: Dataset) -> Dataset:
        """A size that is not given, such as N, is that of an entry which is declared with it."""
        sizes = {
            size: length
            for name in data
            for size, length in zip(self._sizes.get(name, ()), np.shape(data[name]), strict=False)
            if size in self._sizes
        }
        return {**sizes, **data}

    def trace(self, fixed: Dataset, examples: Dataset) -> Adapter:
        return StanAdapter(self._program, fixed).check_names()

    def identity(self) -> object:
        return self._program.digest()


@functools.lru_cache(4)
def _idle_models(digest: str) -> list[Any]:
    """A process keeps them across the copies of a model that it receives, since none can be pickled."""
    return []


def _expand(text: str, folder: Any) -> str:
    """With its includes, and without comments."""

    def include(found: re.Match[str]) -> str:
        return _expand(_read_file(folder / (found[1] or found[2])).decode("utf-8-sig", "replace"), folder)

    return _INCLUDE.sub(include, _COMMENT.sub(r"\1 ", text))


@functools.lru_cache(4)
def _find_throws(text: str) -> list[tuple[str, re.Pattern[str]]]:
    """Each `reject` and `fatal_error` with words, and the form of its message. The longest come first."""
    found = []
    for kind, arguments in _THROW.findall(text):
        words = ".*".join(map(re.escape, re.findall(r'"([^"]*)"', arguments)))
        if re.search(r"\w", words):
            start = "^" if arguments.lstrip().startswith('"') else ""
            found.append((kind, re.compile(start + words, re.DOTALL)))
    return sorted(found, key=lambda each: -len(each[1].pattern))


def _find_declarations(text: str) -> dict[str, list[str]]:
    """Each name in the data block, with its sizes as they are written."""
    block = re.search(r"(?:^|\})\s*data\s*\{([^}]*)\}", text)
    declarations = re.sub(r"<[^>]*>", " ", block[1] if block else "").split(";")
    return {
        name: [size.strip() for sizes in re.findall(r"\[(.*?)\]", each) for size in sizes.split(",")]
        for each in declarations
        for name in re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"\[.*?\]", " ", each))
    }


def _read_file(path: Any) -> bytes:
    try:
        with as_path(path).open("rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None


def _as_json(data: Any) -> str:
    try:
        if data is None or isinstance(data, Mapping):
            text: str | bytes = stanio.dump_stan_json(
                {name: _whole(each) for name, each in (data or {}).items()}
            )
        else:
            text = _read_file(data)
        # Stan reads NaN and infinity only as text.
        entries = json.loads(text, parse_constant=str)
        return json.dumps(dict(sorted(entries.items())))
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        label = data if isinstance(data, str | Path) else "data"
        raise InputError(
            f"{label} must hold numbers and arrays by name, as a dict or JSON: {error}"
        ) from None


def _whole(value: Any) -> Any:
    """Stan takes an integer for a real, but no 1.0 for an integer."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.where(value.mask, np.nan, value.data)
    array = np.asarray(value if not isinstance(value, tuple) else None)
    is_whole = array.dtype.kind == "f" and ((np.abs(array) < 2**31) & (np.floor(array) == array)).all()
    return array.astype(int) if is_whole else value
