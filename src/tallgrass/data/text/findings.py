"""From what the parts hold in a column to the one reading of all of it."""

from collections.abc import Mapping, Sequence

from tallgrass.data.options import Options
from tallgrass.data.source import Column, Spelling
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.parsing import Finding
from tallgrass.errors import InputError


def settle_marks(
    layouts: Sequence[TextLayout], files: Sequence[Mapping[int, Sequence[Finding]]], head: Sequence[Finding]
) -> list[dict[int, str]]:
    """For each file, the decimal mark of each column of which some part was read with the other.

    Where both fit all of a column, the mark that it holds is what the other columns show it to be.
    `head` is of every column's first rows, whether or not the job reads it.
    """
    every = [each for columns in files for findings in columns.values() for each in findings]
    every += head
    shown = {each.mark for each in every if each.is_sure} | {each.decimal for each in layouts if each.decimal}
    grouped = {each.mark for each in every if each.is_grouped}
    marks: list[dict[int, str]] = [{} for _ in files]
    for layout, columns, settled in zip(layouts, files, marks, strict=True):
        for at, findings in columns.items():
            used = {each.mark for each in findings} - {""}
            if not used or any(each.kind == "text" for each in findings):
                continue
            if sure := [each.mark for each in findings if each.is_sure]:
                settled |= {at: sure[0]} if len(used) > 1 else {}
            elif len(shown) == 1 and grouped == shown != used:
                settled[at] = next(iter(shown))
            elif len(used) > 1 or used not in (shown, {layout.usual_decimal}):
                signs = "commas" if "," in used else "points"
                raise InputError(
                    f'{layout.path}, column "{layouts[0].names[at]}": its {signs} '
                    "could be decimal marks or stand between thousands. Name the decimal mark, with "
                    'decimal="," or decimal="." (--decimal).'
                )
    return marks


def describe_column(label: str, name: str, findings: Sequence[Finding]) -> Column:
    kinds = {finding.kind for finding in findings} - {"empty"}
    if not kinds:
        return Column("empty", f'{label}, column "{name}": there are no values in it.')
    if kinds == {"truth"}:
        return Column()
    if not kinds <= {"number", "long"}:
        culprit = "text" if "text" in kinds else "truth"
        return Column("text", next(each.fault for each in findings if each.kind == culprit))
    digits = [each.digits for each in findings if each.digits]
    spelling: Spelling | None = None
    if any(each.has_leading_zeros for each in digits):
        spelling = "leading zeros"
    elif "long" in kinds:
        spelling = "long"
    # Beside 2.50, the zero of 1.10 is only a format.
    elif (
        any(each.has_trailing_zeros for each in digits)
        and len({n for each in digits for n in each.decimals}) > 1
    ):
        spelling = "trailing zeros"
    return Column(is_whole=bool(digits) and all(each.are_whole for each in digits), spelling=spelling)


def require_plain_na(options: Options, name: str, findings: Sequence[tuple[object, Finding]]) -> None:
    """Of a column of text, with the file of each part. Among codes such as US and EU, NA may be one."""
    if options.na is None and all(each.are_pairs for _, each in findings):
        for path, line in ((path, each.na_line) for path, each in findings if each.na_line is not None):
            raise InputError(
                f'{path}, line {line}, column "{name}": NA could be a missing value, or a code like the '
                'others. If it is missing, pass na="NA" (--na NA); if it is a code, name the marks that are '
                'missing, or none with na="".'
            )
