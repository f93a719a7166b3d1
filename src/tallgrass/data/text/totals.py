"""A first or last row that holds the totals of the others."""

import re
from collections.abc import Sequence

import numpy as np

from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.parsing import Facts
from tallgrass.errors import InputError

_TOTAL = r"totals?|sums?|all|overall|summe|(ins)?gesamt\w*|totale|totaal|suma|合計|合计|总计|итого|всего"
_MEAN = r"mean|average|avg"
_SURE_TOTAL = r"(grand|sub)[-_ ]?totals?"


def find_totals(layout: TextLayout, parts: Sequence[Facts]) -> int | None:
    """The line of a file to leave out. One that seems to hold totals is refused, unless the user has said."""
    ends, said = [(facts, end) for facts in parts for end in facts.ends], layout.options.totals
    if said is False or not ends:
        return None
    rows, sums = sum(facts.rows for facts in parts), dict[int, float]()
    for facts in parts:
        for at, total in zip(facts.numeric, facts.sums.tolist(), strict=True):
            sums[at] = sums.get(at, 0) + total
    for facts, (line, text, values) in (ends[-1], ends[0]) if rows > 2 else ():
        label = text.lstrip(f'{layout.delimiter}" ').partition(layout.delimiter)[0].strip('": \r\n')
        if _holds_totals(label, values, np.array([sums[at] for at in facts.numeric]), rows):
            if said:
                return line
            raise InputError(
                f"{layout.path}, line {line}: the row seems to sum up the others. To leave it out, pass "
                "totals=True (--totals); if it is data, totals=False (--no-totals)."
            )
    return ends[-1][1][0] if said else None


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
