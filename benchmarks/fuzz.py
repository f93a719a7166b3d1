"""A coverage-guided fuzzer for text and Matrix Market. Only a `TallgrassError` may come of a file.

pip install atheris
python benchmarks/fuzz.py text -max_total_time=600
"""

import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tallgrass.data", "tallgrass.graphs"]):
    import tallgrass as tg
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
]


def read(path, data):
    path.write_bytes(data)
    with suppress(tg.TallgrassError):
        table = tg.read(path, missing="drop", **OPTIONS[len(data) % len(OPTIONS)]).parsed()
        numbers = (
            [at for at, fault in enumerate(table.faults()[:20]) if not fault] if table.width < 99 else []
        )
        if numbers:
            table.only(numbers).block(0)().read()
    with suppress(tg.TallgrassError):
        if len(data) % 3 == 0:
            _ = tg.read_graph(path).nodes


def main():
    kind, folder = sys.argv.pop(1), Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    for number, seed in enumerate(SEEDS[kind]):
        (folder / "corpus" / str(number)).write_text(seed)
    records.PART_BYTES = 100
    warnings.simplefilter("ignore", tg.InputWarning)
    limits = ["-max_len=300", "-timeout=60", "-rss_limit_mb=8000", f"-artifact_prefix={folder}/"]
    atheris.Setup([*sys.argv, *limits, str(folder / "corpus")], lambda data: read(folder / f"a.{kind}", data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
