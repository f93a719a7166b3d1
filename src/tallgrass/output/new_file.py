"""A file that appears whole or not at all."""

import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tallgrass.data.files import is_zarr
from tallgrass.errors import InputError, StorageFault
from tallgrass.store.job import Location, open_folder
from tallgrass.store.manifest import read_manifest
from tallgrass.store.remote import AnyPath, RemotePath, as_path


def require_free(location: Location, overwrite: bool) -> AnyPath:
    """The only folder that is ever replaced is a Zarr store that is no job's, by another."""
    path = as_path(location)
    if isinstance(path, Path) and not path.absolute().parent.is_dir():
        raise InputError(
            f"{path} is not in a local folder that exists. Create the folder, or choose another."
        )
    if path.exists() and not (
        overwrite and (not path.is_dir() or (path.suffix == ".zarr" and is_zarr(path)))
    ):
        raise InputError(
            f"{path} exists. Choose another name, or replace a file with overwrite=True (--overwrite)."
        )
    if path.is_dir() and read_manifest(open_folder(path)):
        raise InputError(f"{path} is a job's folder. Choose another name.")
    return path


def require_apart(location: Location, inputs: Iterable[str]) -> None:
    """Refuse an output that is an input, holds one, or is a file in one."""

    def real(path: AnyPath) -> str:
        return f"{path.resolve() if isinstance(path, Path) else path}/"

    name, is_there = real(as_path(location)), as_path(location).exists()
    if any(
        each.startswith(name) or (is_there and name.startswith(each))
        for each in map(real, map(as_path, inputs))
    ):
        raise InputError(f"{location} is the job's input, holds it, or lies in it. Choose another name.")


@contextmanager
def new_file(location: Location, overwrite: bool) -> Iterator[Path]:
    """Gives the path of a local draft to write, which may become a folder."""
    path = require_free(location, overwrite)
    folder = Path(tempfile.gettempdir()) if isinstance(path, RemotePath) else path.parent
    draft, old = (folder / f".{uuid.uuid4().hex}.{end}" for end in ("draft", "old"))
    try:
        yield draft
        if isinstance(path, RemotePath):
            _upload(draft, path)
        else:
            if path.is_dir():
                path.replace(old)
            draft.replace(path)
    except OSError as error:
        raise StorageFault(f"{path} can't be written: {error.strerror or error}.") from error
    finally:
        for each in (draft, old):
            shutil.rmtree(each) if each.is_dir() else each.unlink(missing_ok=True)


def _upload(draft: Path, path: RemotePath) -> None:
    """A store's root goes last, so that it opens only when it is whole."""
    if path.is_dir():
        path.call(lambda fs, name: fs.rm(name, recursive=True))
    for file in sorted(draft.rglob("*"), key=lambda each: -len(each.parts)) if draft.is_dir() else [draft]:
        if file.is_file():
            target = path if file == draft else path / file.relative_to(draft).as_posix()
            target.call(lambda fs, name, file=file: fs.put_file(str(file), name))  # type: ignore[misc]
