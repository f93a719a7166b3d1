"""All that knows of the older formats. `docs/format.md` says how each differs, and `tests/released` has
a folder of every kind from each.

A manifest is brought to the present format as it is read. Its `checkpoint_version` then names the format
that the job was begun in, so no call uses its checkpoints.

The functions on inputs take the sources of a table, whose older fingerprints only this module can form.
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.credentials import is_credential
from tallgrass.hashes import hash_array, hash_json
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.records import OLDER_RECORDS, Json, record_class

# In place of an argument that no call can be compared with.
UNKNOWN = "(not recorded)"
# Where earlier formats noted finished chunks, and the submissions that had waited for other jobs.
OLD_MARKERS, OLD_WAITS = ["_work/receipts"], "_work/waits"
# The id that format 2 gave to a job of format 1.
_FIRST_ID = "format-1"
# Format 1 stored a class by its bare name.
_FIRST_CLASSES = {
    name: f"{package}.{name}"
    for package, names in {
        "batch": "Ingested",
        "graphs": "Communities Hits Ids PageRank",
        "linalg": "Basis Eigenpairs Factored LeastSquares PCA Projection Pseudoinverse QR Refined SVD "
        "Standardized Summary Survey Triplets",
        "markov": "ChainAnalysis",
        "mcmc": "Samples",
        "stats": "BayesianRegression ClusterSums Components Design FittedModel Formula Gaussian GroupSums "
        "LatentModel Levels LinearFit Mixture NormalInverseWishart Observations Regression Roles RowTotals",
    }.items()
    for name in names.split()
}
# Format 1 misread some input of every other kind, and what it stored does not show whether it did.
_FIRST_READ_RIGHTLY = ("MemorySource", "NpySource")
_NOT_LAYOUT = ("format", "label", "sources", "fingerprint", "text_gaps", "verbatim")
# Their levels are known by hashes of text as it was spelled.
_WITH_LEVELS = (
    "stats.Regression",
    "stats.GeneralizedRegression",
    "stats.BayesianRegression",
    "stats.RidgeFits",
)


def upgrade_job(job: Json, version: int) -> Json:
    """The fields of a manifest that was written in this format."""
    if version == 1:
        job = _from_format_1(job)
    return _from_format_2(job) if version <= 2 else job


def upgrade_activity(activity: Json, started: float | None, beat: float) -> Json:
    """Of a claim on a folder. Format 1 kept no history, so all its time counts as one step."""
    if "history" in activity or started is None:
        return activity
    return activity | {"history": {"started": started, "steps": {"work": [1, max(0.0, beat - started)]}}}


def is_comparable(argument: Json, has_other_digests: bool) -> bool:
    """Whether a stored argument that differs from a call's shows that the call is another."""
    if isinstance(argument, list):
        is_digest = bool(argument) and all(re.fullmatch("[0-9a-f]{8}", str(each)) for each in argument)
    else:
        is_digest = re.fullmatch(r"\w+ [0-9a-f]{32}", str(argument)) is not None
    return argument != UNKNOWN and not (is_digest and has_other_digests)


def find_edits(request: Any, digests: Mapping[str, str], libraries: Iterable[str]) -> list[str]:
    """The names in the user's code that surely differ from those of a request with older digests.

    Those of format 2 are today's, except of our own classes and functions, whose modules they held.
    """
    if request.digest_version != 1 or any(each.startswith("tallgrass.") for each in libraries):
        return []
    stored = {name: each for name, each in request.code.items() if not name.endswith(" (state)")}
    return [name for name, each in stored.items() if digests.get(name) != each]


def why_outdated(job: Any, tables: Sequence[Any], names_files: bool) -> str | None:
    """Why this release would not stand by the result in a manifest, whose call has these tables."""
    if _begun_in(job) > 2:
        return None
    if job.kind in ("engine.Value", "batch.Mapped") or names_files:
        return "that release did not notice changes in the files that your code reads"
    if re.match(r"[^~]*[-*/^][^~]*~", str(job.request.arguments.get("formula"))):
        return "that release left out the arithmetic in a response"
    if _may_misstate(job, tables):
        return "that release could get the rank, the errors or the tests of such a fit wrong"
    if job.request.operation == "pca" and any(table.sparse for table in tables):
        return "that release lost digits where a sparse column lies far from 0"
    if job.request.operation in ("sample", "sample_each", "calibrate"):
        return "that release could miss the wide end of a funnel, and say that it had converged"
    sources = [source for table in tables for source in table.sources]
    if _begun_in(job) == 2:
        return "that release could misread such input" if any(map(_second_may_misread, tables)) else None
    if any(type(each).__name__ not in _FIRST_READ_RIGHTLY or each.schema.cells for each in sources):
        return "that release misread some input of this kind"
    fields = job.result["fields"] if job.result else {}
    is_robust = fields.get("cov", "classical") != "classical" and job.request.operation == "regress"
    if is_robust or fields.get("method") == "randomized" or job.request.operation in ("ingest", "mixture"):
        return "that release could get such a result, or its stated errors, wrong"
    return None


def has_mixed_up_rows(job: Any, source_rows: Iterable[NDArray[Any]]) -> bool:
    """Of an ingested store, given the chunks of its rows' numbers in their source.

    Where it dropped rows, format 1 could store some twice and lose others.
    """
    last = -1
    for chunk in source_rows if _begun_in(job) == 1 else ():
        if (np.diff(chunk, prepend=last) <= 0).any():
            return True
        last = chunk[-1]
    return False


def is_same_input(stored: Json, now: Json, sources: Sequence[Any]) -> bool:
    """Whether two descriptions, of which `stored` may be older, are of the same columns of the same data."""
    version = stored.get("format", 1)
    if version == FORMAT_VERSION:
        return bool(stored["fingerprint"] == now["fingerprint"])
    earlier = list(sources)
    if len(stored["sources"]) != len(sources):  # A file was opened once more for its ids.
        by_locator = {json.dumps(source.origin.locator): source for source in sources}
        if not by_locator.keys() >= set(map(json.dumps, stored["sources"])):
            return False
        earlier = [by_locator[json.dumps(each)] for each in stored["sources"]]
    if version == 1:
        prints = list(map(_first_fingerprint, earlier))
    else:
        grids = (source.schema.grid for source in earlier)
        prints = [source.fingerprint() for source in earlier]
        prints += [each.digest() for each in grids if each and each.dims]
    layout = {name: each for name, each in stored.items() if name not in _NOT_LAYOUT}
    if hash_json([layout, prints]) != stored["fingerprint"]:
        return False
    if version == 1:
        # It took a pandas index for one more column.
        parts = [[at, _unless_all_shown(columns, sources, at)] for at, columns, *_ in now["parts"]]
        now = now | {"parts": parts}
    return bool(_simplify(stored, earlier) == _simplify(now, sources))


def is_read_otherwise(stored: Json, sources: Sequence[Any]) -> bool:
    """Whether the same files now give other rows than they gave the job with this description."""
    return "format" not in stored and any(map(_first_read_otherwise, sources))


def _begun_in(job: Any) -> int:
    return int((job.checkpoint_version or {}).get("format", FORMAT_VERSION))


def _from_format_1(job: Json) -> Json:
    # A job that it was clearing has lost some of its work, and matches no call.
    is_cleared, request = job.pop("clearing"), job["request"]
    if request["operation"] == "analyse_chain":
        request["arguments"] |= dict.fromkeys(["graph", "states"], UNKNOWN)
    return job | {
        "id": _FIRST_ID,
        "request": request | {"operation": request["operation"] + " (cleared)" * is_cleared},
        "vacant": is_cleared,
        "checksums": dict.fromkeys(job["arrays"], ""),
    }


def _with_full_names(tree: Json) -> Json:
    match tree:
        case {"record": str(name), "fields": dict(fields)}:
            return {"record": _FIRST_CLASSES.get(name, name), "fields": _with_full_names(fields)}
        case dict():
            return {key: _with_full_names(each) for key, each in tree.items()}
        case list():
            return list(map(_with_full_names, tree))
    return tree


def _from_format_2(job: Json) -> Json:
    request, is_first = job["request"], job["id"] == _FIRST_ID
    # Format 1 recorded no code, and format 2 took it on trust when it carried such a job on.
    digests = {name: digest for name, (_, digest, _) in (request.get("code") or {}).items()}
    code = {"code": {}, "digest_version": 0} if is_first else {"code": digests, "digest_version": 1}
    arguments = request["arguments"]
    if job["kind"] == "engine.Value":
        arguments = {name: UNKNOWN if _is_in_clear(name, each) else each for name, each in arguments.items()}
    if request["operation"] == "power_iteration":
        arguments = arguments | {"which": "magnitude"}
    elif request["operation"] == "apply":  # A model's digest changes when its class gains a field.
        arguments = arguments | {"model": UNKNOWN}
    elif (
        request["operation"] in ("svd", "pca") and job["result"] and not job["result"]["fields"]["converged"]
    ):
        arguments = arguments | {"max_iter": 100}
    elif request["operation"] in ("regress", "glm"):
        arguments = _upgrade_regression_arguments(arguments)
    result = _with_full_names(job["result"]) if is_first else job["result"]
    renamed = {"vacant": "replaceable", "home": "staging", "meaning": "checkpoint_version"}
    job.pop("input_warnings", None)
    inputs = (
        {"input": request["input"] and request["input"] | {"verbatim": True}} if "input" in request else {}
    )
    return {renamed.get(name, name): each for name, each in job.items()} | {
        "request": request | {"arguments": arguments} | code | inputs,
        "checkpoint_version": {"format": 1 if is_first else 2},
        "also_read": {},
        # A result of format 1 stayed as it was while format 2 worked on its job.
        "kind": (_FIRST_CLASSES | {"stats.RidgeFits": "stats.Regressions"}).get(job["kind"], job["kind"]),
        "result": _with_verbatim_levels(_without_witness(_without_level_means(result))),
    }


def _with_verbatim_levels(result: Json) -> Json:
    if not result or result["record"] not in _WITH_LEVELS:
        return result
    recipe = result["fields"].get("_recipe") or {"record": "data.Recipe", "fields": {}}
    recipe = recipe | {"fields": recipe["fields"] | {"verbatim": True}}
    return result | {"fields": result["fields"] | {"_recipe": recipe}}


def _upgrade_regression_arguments(arguments: Json) -> Json:
    """Plain least squares noted others than the rest did. One that is left out is not compared."""
    found = {name: each for name, each in arguments.items() if each is not None and name != "named"}
    if "named" in arguments and arguments["roles"][3]:
        found["absorb"] = arguments["named"][0] or ""
    _, kinds, _, has_bar = parts = arguments.get("parts", [None, [], [], False])
    found["parts"] = parts if has_bar or set(kinds) - {"control"} else None
    return found | {"ridge": np.ravel(arguments["ridge"]).tolist()}


def _without_level_means(tree: Json) -> Json:
    """The observations of a regression held the means of `absorb`. They go to the record around those."""
    match tree:
        case {"fields": dict(fields)}:
            fields = _without_level_means(fields)
            if tree["record"] == "stats.Observations":
                fields.pop("effects")
            elif tree["record"] == "stats.FittedModel":
                fields["means"] = tree["fields"]["observations"]["fields"]["effects"]
            return tree | {"fields": fields}
        case dict():
            return {key: _without_level_means(each) for key, each in tree.items()}
    return tree


def _upgrade_plain_model(
    observations: Any, fit: Any, covariance: Any, totals: Any, named: Any, means: Any, unit: float = 1.0
) -> Any:
    """It kept the absorbed levels' means, but neither their effects nor their labels."""
    width, effects = len(fit.slopes), []
    if means is not None:
        values = means.sums[:, -1] - means.sums[:, 1:-1] @ fit.slopes
        levels = means._replace(sums=np.column_stack([values, 0 * values]))
        effects = [record_class("stats.Effect")([named[0] or ""], levels, [])]
    columns = ["control"] * width, list(range(width))
    return record_class("stats.Predictor")(
        observations,
        *columns,
        fit,
        covariance,
        unit,
        effects,
        None,
        means=means,
        sums=totals,
        weights=named[1],
    )


def _upgrade_ridge_fits(_observations: Any, _is_predictor: list[bool], **fields: Any) -> Any:
    """They kept only their coefficients."""
    first, coef = int(_observations.design.intercept), fields["coef"]
    offset = np.append(np.zeros(len(coef) - first), coef[:first].sum(axis=0))
    fit = record_class("stats.LinearFit")(0 * offset, offset, coef[first:], coef[:0], np.ones(first), [])
    kinds = ["control" if each else "response" for each in _is_predictor]
    regressors = np.flatnonzero(_is_predictor).tolist()
    model = record_class("stats.Predictor")(_observations, kinds, regressors, fit, coef[:0], 1.0, [], None)
    return record_class("stats.Regressions")(**fields, stderr=None, _model=model, _estimates=None)


OLDER_RECORDS["stats.FittedModel"] = _upgrade_plain_model
OLDER_RECORDS["stats.RidgeFits"] = _upgrade_ridge_fits
OLDER_RECORDS["stats.RowTotals"] = lambda summary, nobs, log_weights: record_class("stats.Sums")(
    summary, nobs, log_weights
)


def _may_misstate(job: Any, tables: Sequence[Any]) -> bool:
    """Ranks of float32, and regressions other than the plainest."""
    operation, fields = job.request.operation, job.result["fields"] if job.result else {}
    decides_rank = operation in ("lstsq", "qr", "pinv", "regress", "glm", "bayes_regress", "fit_gaussian")
    if decides_rank or fields.get("whiten"):
        return any(table.find_epsilons().any() for table in tables) or (
            operation in ("regress", "glm")
            and any(
                [
                    fields.get("ridge") or fields.get("penalties") or fields.get("aliased"),
                    fields.get("problems"),
                    fields.get("cov", "classical") != "classical" or fields.get("family") == "gamma",
                    job.request.arguments.get("intercept") is False,
                ]
            )
        )
    return False


def _second_may_misread(table: Any) -> bool:
    """Text, dates, filters on stored columns, and a fill value of 0."""
    used = (part for part in table.every_part() if part.source.schema.columns and part not in table.guards)
    files = [each for source in table.sources for each in getattr(source, "sources", [source])]
    return (
        any(each.origin.is_text or (table.filters and each.schema.columns) for each in table.sources)
        or any(column.fault for part in used for column in part.describe())
        or any(hasattr(each, "coding") and each.coding.zero_refusal for each in files)
    )


def _simplify(description: Json, sources: Sequence[Any]) -> Json:
    """A layout without what tells the formats apart: how ids are read, and how columns are grouped."""

    def list_columns(parts: Json) -> Json:
        found = []
        for named, columns, *_ in parts:
            if isinstance(named, int):
                source = sources[named]
                columns = columns or (source.schema.columns and range(source.schema.width))
                place = source.origin.locator or named
            else:
                place = named | {name: list_columns(named[name]) for name in ("parts", "guards")}
            found += [[place, at] for at in columns or [None]]
        return found

    def list_options(options: Json) -> str:
        given = {name: each for name, each in options.items() if each not in (None, [])}
        return json.dumps(given | {"as_text": None, "totals": None}, sort_keys=True)

    layout = {name: each for name, each in description.items() if name not in _NOT_LAYOUT}
    layout |= {name: list_columns(layout[name]) for name in ("parts", "guards", "filters") if name in layout}
    return layout | {"options": set(map(list_options, layout["options"]))}


def _without_witness(result: Json) -> Json:
    """Draws had some positions and their densities. Where there is no tuning, a later run begins at those."""
    if not result or "_witness" not in result["fields"]:
        return result
    fields = dict(result["fields"])
    witness = fields.pop("_witness")
    return result | {"fields": fields | {"_positions": witness[0] if witness else None}}


def _is_in_clear(name: str, value: Json) -> bool:
    """Whether an argument of a user's operation is a credential that format 2 did not know for one."""
    if isinstance(value, str) and re.fullmatch(r"\w+ [0-9a-f]{32}", value):
        return False
    return is_credential(value, name) or is_credential(json.dumps(value))


def _unless_all_shown(columns: Json, sources: Sequence[Any], at: Json) -> Json:
    return None if isinstance(at, int) and tuple(columns or ()) == sources[at].schema.shown else columns


def _first_fingerprint(source: Any) -> Json:
    listings = source.origin.listings
    match type(source).__name__:
        case "StackedSource":
            return list(map(_first_fingerprint, source.sources))
        case "NpySource":
            return listings[0].fingerprint
        case "ChunkedSource":
            return source.fingerprint()[:2]
        case "CsrGroupSource":
            return [source.variable.name, type(listings[0]).of(source.variable.path).fingerprint]
        case "IngestedSource":
            return source.fingerprint()
        case "StagedMatrix":
            return (
                listings[0].fingerprint
                if source.stored.layout == "csr"
                else _of_sparse(source.stored.whole())
            )
        case "MemorySource":
            return _of_sparse(source.values) if source.schema.sparse else hash_array(source.values)
        case "FrameSource":
            return _of_frame(source)
        case "DaskSource":
            return source.origin.lazy.name
        case "DaskFrameSource":
            return _dask_token(source.origin.lazy)
    return hash_json(source.fingerprint())


def _first_read_otherwise(source: Any) -> bool:
    """Today's fingerprint says more than the files' where an axis is moved or values are decoded anew."""
    match type(source).__name__:
        case "StackedSource":
            parts = source.sources
            return len(source.fingerprint()) > len(parts) or any(map(_first_read_otherwise, parts))
        case "ChunkedSource":
            return len(source.fingerprint()) > 1 + len(source.origin.listings)
    return False


def _dask_token(frame: Any) -> str:
    # By name, since the store imports nothing of Dask. A Dask frame has loaded it.
    return str(sys.modules["dask.base"].tokenize(frame))


def _of_sparse(matrix: Any) -> Json:
    from scipy.sparse import csr_array

    rows = csr_array(matrix)
    return [rows.shape[1], *map(hash_array, (rows.data, rows.indices, rows.indptr))]


def _of_frame(source: Any) -> Json:
    """Text had pandas' own hash, where today it has a list of two."""
    import pandas as pd

    def of_text(column: Any) -> str:
        hashable = column.astype("string") if column.dtype == object else column
        return hash_array(pd.util.hash_pandas_object(hashable, index=False).to_numpy())

    names, *hashes = source.fingerprint()
    columns = (column for _, column in pd.DataFrame(source.frame).items())
    pairs = zip(hashes, columns, strict=True)
    return [names, *(of_text(column) if isinstance(each, list) else each for each, column in pairs)]
