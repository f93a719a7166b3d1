"""A file that appears whole or not at all."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tallgrass.errors import InputError, StorageFault
from tallgrass.store.job import Location
from tallgrass.store.remote import as_path


@contextmanager
def new_file(location: Location, overwrite: bool) -> Iterator[Path]:
    """Gives the path of a draft to write."""
    path = as_path(location)
    if not isinstance(path, Path) or not path.absolute().parent.is_dir():
        raise InputError(
            f"{path} is not in a local folder that exists. Create the folder, or choose another."
        )
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(
            f"{path} exists. Choose another name, or replace a file with overwrite=True (--overwrite)."
        )
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise StorageFault(f"{path} can't be written: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)
