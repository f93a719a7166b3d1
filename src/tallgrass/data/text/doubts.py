"""Lines that may be other than they were taken for: comments that could be rows, and rows of totals."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.parsing import Facts

_TOTAL = r"totals?|sums?|all|overall|summe|(ins)?gesamt\w*|totale|totaal|suma|合計|合计|总计|итого|всего"
_MEAN = r"mean|average|avg"
_SURE_TOTAL = r"(grand|sub)[-_ ]?totals?"


def doubts_about(layout: TextLayout, parts: Sequence[Facts]) -> Iterator[str]:
    """Of one file. To give `comment` is to settle them."""
    if layout.options.comment is not None:
        return
    if lines := [line for facts in parts for line in facts.doubtful]:
        yield (
            f"{layout.path}, line {lines[0]}{' and others' * (len(lines) > 1)}: taken for a comment, "
            "although it "
            'has the cells of a row. To read it, pass comment="" (--comment ""); if it is a comment, '
            "name its "
            'mark, as in comment="#".'
        )
    ends = [(facts, end) for facts in parts for end in facts.ends]
    rows, sums = sum(facts.rows for facts in parts), dict[int, float]()
    for facts in parts:
        for at, total in zip(facts.numeric, facts.sums.tolist(), strict=True):
            sums[at] = sums.get(at, 0) + total
    for facts, (line, text, values) in (
        (ends[-1], ends[0]) if rows > 2 and ends and not layout.options.as_text else ()
    ):
        label = text.lstrip(f'{layout.delimiter}" ').partition(layout.delimiter)[0].strip('": \r\n')
        if _holds_totals(label, values, np.array([sums[at] for at in facts.numeric]), rows):
            is_named = text.lstrip('" ').startswith(label) and not re.match(r"[-+.\d]", label)
            remedy = f", or leave it out with comment={label!r} (--comment)" * is_named
            yield (
                f"{layout.path}, line {line}: the row seems to sum up the others, but is used as data. "
                f'Remove it{remedy}. If it is data, pass comment="#".'
            )
            return


@np.errstate(all="ignore")
def _holds_totals(label: str, values: np.ndarray, sums: np.ndarray, rows: int) -> bool:
    shares = (sums / values - 1)[np.isfinite(values) & (values != 0)]

    def says(words: str) -> bool:
        return re.search(rf"(?i)\b({words})\b", label) is not None

    # With subtotals, the other rows hold each value twice.
    is_total = (
        says(_TOTAL) and len(shares) and (np.isclose(shares, 1, 0.002).any() or np.allclose(shares, 2, 0.002))
    )
    is_mean = says(_MEAN) and np.isclose(shares, rows - 1, 0.002).any()
    is_plain_sum = rows > 5 and len(shares) > 1 and np.allclose(shares, 1, 1e-9)
    return bool(says(_SURE_TOTAL) or is_total or is_mean or is_plain_sum)
