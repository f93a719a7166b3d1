import tempfile

import pytest

from tallgrass.data.text import parts, records


@pytest.fixture
def small_parts(monkeypatch):
    """Text is cut into parts of about 1 kB."""
    monkeypatch.setattr(records, "PART_BYTES", 1000)


@pytest.fixture
def parsed_bytes(monkeypatch):
    """The size of each part that is parsed, in this process."""
    sizes, parse = [], parts.parse

    def counting(data, *rest):
        sizes.append(len(data))
        return parse(data, *rest)

    monkeypatch.setattr(parts, "parse", counting)
    return sizes


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which temporary folders are made."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
