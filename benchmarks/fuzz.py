"""A coverage-guided fuzzer for text, expressions and Matrix Market. Any error but an `InputError` is a fault.

pip install atheris
python benchmarks/fuzz.py text -max_total_time=600
"""

import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import atheris
import pandas as pd

with atheris.instrument_imports(include=["tallgrass.data", "tallgrass.graphs"]):
    import tallgrass as tg
    from tallgrass.data.expressions import skipping  # noqa: F401
    from tallgrass.data.text import records, source  # noqa: F401
    from tallgrass.graphs import graph  # noqa: F401

SEEDS = {
    "text": [
        "a,name,b\n1.5,Zoë,-2\n3,Al,4e3\n#5,Bo,NA\nTotal,,9\n",
        'Title, 1857\r\n\r\n"a";"b";\r\n1,5;"x\n""y";\r\n2;true;\r\n',
        "# Undirected graph\n# from\tto\n1\t2\n2\t3\n",
        "0 1 {}\n1  2 {'weight': 2.0}\n% note\n",
        ",a,b\na,0,1\nb,1,#DIV/0!\n",
        "Source|Target|Type\nann|bob|Directed\n",
    ],
    "expression": [
        "x > 1 and not (`a b` % 2 == 0) | isna(x)",
        "s in ['u', 'O\\'N'] & ~(n == 9007199254740993)",
        "hours(t - date(t)) < 3 or year(day) == 2024 or 1 <= n <= 6",
        "day >= '25/02/2024 1:30 PM' and t < datetime('2024-01-01T00:00Z') + 30",
        "date(day, '%d/%m/%Y') != 'Mon Jan 15 2024 12:00 GMT-0500'",
        "where(x > 0, np.log(x), clip(-x ** 2, 0, 1)) // 3 > 0",
    ],
    "mtx": [
        "%%MatrixMarket matrix coordinate real general\n% note\n3 3 2\n1 1 1.5\n3 2 -2e3\n",
        "%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n",
        "%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n2\n3\n",
        "%%MatrixMarket matrix array complex hermitian\n1 1\n1 0\n",
    ],
}
OPTIONS = [
    {},
    {},
    {},
    {},
    {"header": False},
    {"header": True, "skip_rows": 1},
    {"decimal": ","},
    {"na": "#", "comment": ""},
    {"totals": True},
]
FRAME = pd.DataFrame(
    {
        "x": [0.5, None, -2, 7],
        "n": [1, 2, 3, 2**60],
        "a b": [True, False, True, True],
        "s": ["u", None, "O'N", "é"],
        "day": ["01/02/2024", "25/02/2024", None, "03/04/2024"],
        "t": pd.to_datetime(["2024-01-01", "2024-06-01", None, "2040-07-01"]).tz_localize("Europe/Oslo"),
    }
)


def filter_rows(path, data):
    """Arrow may skip no row that the same filter keeps in memory."""
    kept = []
    for table in (FRAME, path):
        with suppress(tg.InputError):
            kept.append(tg.read(table).where(data.decode(errors="replace")).positions().tolist())
    assert kept[:1] == kept[-1:], kept


def read(path, data):
    path.write_bytes(data)
    with suppress(tg.InputError):
        table = replace(tg.read(path, missing="drop", **OPTIONS[len(data) % len(OPTIONS)]), text=True)
        if table.width < 99 and (table := table.with_ids([0] * (len(data) % 2)).parsed()).rows:
            table.block(0)().read()
    with suppress(tg.InputError):
        if len(data) % 3 == 0:
            _ = tg.read_graph(path).nodes


def main():
    kind, folder = sys.argv.pop(1), Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    for number, seed in enumerate(SEEDS[kind]):
        (folder / "corpus" / str(number)).write_text(seed)
    records.PART_BYTES = 100
    target = partial(read, folder / f"a.{kind}")
    if kind == "expression":
        FRAME.to_parquet(folder / "a.parquet", row_group_size=1)
        target = partial(filter_rows, folder / "a.parquet")
    limits = ["-max_len=300", "-timeout=60", "-rss_limit_mb=8000", f"-artifact_prefix={folder}/"]
    atheris.Setup([*sys.argv, *limits, str(folder / "corpus")], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
