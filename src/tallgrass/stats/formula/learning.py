"""Learning a formula's levels, means and deviations from all the rows, in one pass."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.expressions.parsing import parse_factor
from tallgrass.data.expressions.tree import Node
from tallgrass.data.levels import fold_case, spell_level
from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.shift import find_central_point
from tallgrass.linalg.core.small import Floats, column_norms, dense
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.linalg.core.summary import Summary, empty_summary, householder_summary, merge_summaries
from tallgrass.stats.formula.design import Design, Levels, plain_design
from tallgrass.stats.formula.terms import Formula, is_indicators

MOST_COLUMNS = 5000
_MOST_CROSSED = 10
_BATCH_ROWS = 1 << 14
_NUMBER_OR_DATE = re.compile(r"[-+−$€£¥₹(]?\s?[.,]?\d[-+\d.,:/\s'’eETZ%$€£)]*")
_QUANTITY = re.compile(r"[^\w\s]?\s?[-+−]?\d[\d.,\s]*\D{0,6}")


@record("stats.FactorSummary")
class FactorSummary(NamedTuple):
    """For each category, the key of each level by its label; and the summary of what is centred."""

    rows: int
    levels: dict[str, dict[str, float]]
    summary: Summary


def learn_design(
    run: Run,
    table: Table,
    formula: Formula,
    counted: Callable[[Floats], Floats],
    earlier: Design | None = None,
) -> Design:
    """`counted` keeps the rows of a batch that count. An `earlier` design is only given new levels."""
    design, nodes, bare_text, categories = sort_factors(table, formula, earlier)
    columns = formula.predictor_columns
    is_plain = all(node.kind == "column" for node in nodes.values()) and not categories
    if is_plain and formula.terms == [[column] for column in columns]:
        return plain_design(columns, len(columns), formula.intercept)

    learnt = (
        {} if earlier else {key: inner for node in nodes.values() for key, inner in node.learnt().items()}
    )
    if any(nodes[label].learnt() for label in categories):
        raise InputError("A category can't be made of a centred or scaled column. Use the column as it is.")
    seen = FactorSummary(0, {}, empty_summary(0))
    if categories or learnt:
        seen = run.fold(
            "levels", table, partial(_summarize_factors, design, categories, learnt, counted), _merge
        )
        require_rows(table, seen.rows)
    deviations = column_norms(seen.summary.r) / np.sqrt(max(1, seen.rows - 1))
    moments = dict(
        zip(learnt, zip(seen.summary.mean.tolist(), deviations.tolist(), strict=True), strict=True)
    )
    described = table.describe()
    levels = {}
    for label in categories:
        inner = nodes[label].arguments[0] if nodes[label].arguments else nodes[label]
        column = described[design.position(inner.columns()[0])]
        is_text = inner.kind == "column" and bool(column.fault)
        order = list(map(spell_level, column.levels())) if column.levels else None
        if (
            not is_text
            and inner.kind == "column"
            and max(map(abs, seen.levels[label].values())) >= EXACT_BELOW
        ):
            raise InputError(
                f"{label} has a level of 2^53 or more, which floats can't tell apart. Give them as text."
            )
        if label in bare_text and order is None:
            _refuse_typos(label, seen.levels[label], column.fault)
        levels[label] = _order_levels(
            label, seen.levels[label], nodes[label], is_text, order, design.levels.get(label)
        )
    # Before formulaic, which takes each subset of a term's categories in turn.
    for term in formula.terms:
        counts, name = [len(levels[each].labels) for each in term if each in levels], ":".join(term)
        _require_few(math.prod(counts) - 1, name)
        if len(counts) > _MOST_CROSSED:
            raise InputError(
                f"{name} crosses {len(counts)} categories; the limit is {_MOST_CROSSED}. "
                "Combine them into one column."
            )
    design = design._replace(
        blocks=expand_terms(formula, set(categories)), levels=levels, moments=design.moments | moments
    )
    _require_few(design.width, "The formula")
    return design


def sort_factors(
    table: Table, formula: Formula, earlier: Design | None = None
) -> tuple[Design, dict[str, Node], set[str], list[str]]:
    """What needs no pass: the design so far, each factor, the bare columns of text, and the categories."""
    columns = formula.predictor_columns
    design = earlier or Design(columns, len(columns), formula.intercept, formula, [], {}, {})
    faults, labels = table.faults(), list(dict.fromkeys(label for term in formula.terms for label in term))
    nodes = {label: design.node(label) for label in (*labels, formula.response)}
    bare_text = {
        label
        for label in labels
        if nodes[label].kind == "column" and faults[design.position(nodes[label].value)]
    }
    categories = [label for label in labels if nodes[label].kind == "category" or label in bare_text]
    if nodes[formula.response].kind == "category":
        raise InputError(f"The response {formula.response} must be a number, such as I(x == 'yes').")
    require_numbers(design, table, [*(label for label in labels if label not in bare_text), formula.response])
    return design, nodes, bare_text, categories


def require_numbers(design: Design, table: Table, labels: list[str] | None = None) -> None:
    """Refuse text where the design computes with it: in these factors, or else in all its numeric ones."""
    faults = table.faults()
    positions = list(range(design.inputs))
    if design.formula is not None:
        if labels is None:
            named = {label for block in design.blocks for label, _ in block}
            labels = sorted(named - design.levels.keys())
        wrapped = (Node("call", None, (design.node(label),)) for label in labels)
        positions = [design.position(name) for node in wrapped for name in node.numeric_columns()]
    for fault in filter(None, (faults[position] for position in positions)):
        raise InputError(f"{fault} Correct the data, or choose other columns.")


def _summarize_factors(
    design: Design,
    categories: list[str],
    learnt: dict[str, Node],
    counted: Callable[[Floats], Floats],
    block: Block,
) -> FactorSummary:
    rows, summary = 0, empty_summary(len(learnt))
    keys: dict[str, list[Floats]] = {label: [np.zeros(0)] for label in categories}
    for batch in block.batches(_BATCH_ROWS):
        batch = counted(np.asarray(dense(batch), np.float64))
        rows += len(batch)
        for label, found in keys.items():
            found.append(np.unique(design.factor(label, batch)))
        if learnt and len(batch):
            values = np.column_stack([design.factor(key, batch, node) for key, node in learnt.items()])
            summary = merge_summaries(summary, householder_summary([values], find_central_point(values)))
    levels, spellings = {}, block.spellings()
    for label, found in keys.items():
        distinct = np.unique(np.concatenate(found)).tolist()
        _require_few(len(distinct), label)
        levels[label] = {spellings.get(key) or repr(key + 0).removesuffix(".0"): key for key in distinct}
    return FactorSummary(rows, levels, summary)


def _merge(first: FactorSummary, second: FactorSummary) -> FactorSummary:
    levels = {label: known | second.levels[label] for label, known in first.levels.items()}
    for label, known in levels.items():
        _require_few(len(known), label)
    return FactorSummary(first.rows + second.rows, levels, merge_summaries(first.summary, second.summary))


def _require_few(columns: int, culprit: str) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{culprit} would make at least {columns:,} columns, whose triangular factor takes "
            f"{8 * columns**2 / 2**30:,.1f} GiB; the limit is {MOST_COLUMNS:,} columns. "
            'If a category has many levels, absorb it after a bar, as in "y ~ x | firm".'
        )


def _refuse_typos(label: str, levels: dict[str, float], fault: str | None) -> None:
    """Else one mistyped cell would silently add a level, or turn a column of numbers into a category."""
    plain: dict[str, str] = {}
    for level in levels:
        if (other := plain.setdefault(fold_case(level).rstrip("."), level)) != level:
            raise InputError(
                f'The column "{label}" has both "{other}" and "{level}". Spell them alike or, if '
                f"they differ, write C({label}) in the formula."
            )
    if 2 * sum(
        any(form.fullmatch(level) for form in (_NUMBER_OR_DATE, _QUANTITY)) for level in levels
    ) >= len(levels):
        raise InputError(
            f"{fault} Correct the data or, if it is a category, write C({label}) in the formula."
        )


def _order_levels(
    label: str,
    keys: dict[str, float],
    node: Node,
    is_text: bool,
    order: list[str] | None,
    earlier: Levels | None,
) -> Levels:
    reference = node.value if node.kind == "category" else None
    if earlier is not None:
        keys, reference = (
            keys | dict(zip(earlier.labels, earlier.keys.tolist(), strict=True)),
            earlier.labels[0],
        )
    if len(keys) == 1:
        raise InputError(
            f'{label} has the one level "{next(iter(keys))}", so it explains nothing. Leave it out.'
        )
    ranks = {level: rank for rank, level in enumerate(order or ())}
    labels = sorted(keys, key=lambda level: (ranks.get(level, len(ranks)), level if is_text else keys[level]))
    if reference is not None:
        if reference not in keys:
            raise InputError(f'{label} has no level "{reference}". It has: {", ".join(labels[:20])}.')
        labels.sort(key=lambda level: level != reference)
    return Levels(labels, np.array([keys[level] for level in labels]))


def expand_terms(formula: Formula, categories: set[str]) -> list[list[tuple[str, bool]]]:
    """formulaic decides which factors leave out a level, given the earlier terms. It sees stand-ins, so that
    it evaluates nothing. An i() with a reference or a second factor leaves out just what it names."""
    if not categories:
        return [[(label, False) for label in term] for term in formula.terms]
    import formulaic
    import pandas as pd

    labels = {f"f{number}": label for number, label in enumerate(formula.expressions)}
    stand_ins = {label: name for name, label in labels.items()}
    example = {
        name: pd.Categorical(["a", "b"]) if label in categories else [0.0, 1.0]
        for name, label in labels.items()
    }
    named = {each for each in categories if is_indicators(each) and parse_factor(each).value is not None}
    is_fixed = [
        any(each in named or (is_indicators(each) and term[1:]) for each in term) for term in formula.terms
    ]
    free = [term for term, fixed in zip(formula.terms, is_fixed, strict=True) if not fixed]
    terms = [str(int(formula.intercept)), *(":".join(map(stand_ins.__getitem__, term)) for term in free)]
    structure = formulaic.model_matrix(
        formulaic.Formula(" + ".join(terms), _ordering="none"), pd.DataFrame(example), context={}
    ).model_spec.structure
    coded, blocks = (term for term in structure if str(term.term) != "1"), []
    for term, fixed in zip(formula.terms, is_fixed, strict=True):
        if fixed:
            blocks.append([(each, each in named) for each in term])
            continue
        for scoped in (each for each in next(coded).scoped_terms if each.factors):
            blocks.append([(labels[each.factor.expr], bool(each.reduced)) for each in scoped.factors])
    return blocks
