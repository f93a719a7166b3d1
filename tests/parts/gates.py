"""Jobs that go on until a test lets them end."""

import time
from pathlib import Path

import tallgrass as tg


def submit_gate(folder, client, name="gate"):
    """A job that ends once the file at `folder / name` exists."""
    gate = str(folder / name)

    def wait(item):
        while not Path(gate).exists():
            time.sleep(0.02)
        if said := Path(gate).read_text():
            raise ZeroDivisionError(said)
        return item

    return tg.submit(tg.map, wait, [1], out=folder / "runs" / name, client=client, version="1")


def open_gate(folder, name="gate", error=""):
    (folder / f"{name}.new").write_text(error)
    (folder / f"{name}.new").replace(folder / name)
