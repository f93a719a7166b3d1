"""Opening a Zarr store, an HDF5 file or a NetCDF file, and finding the variable in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from tallgrass.data.files import is_zarr
from tallgrass.data.source import quoted
from tallgrass.errors import InputError, TallgrassError, missing_extra
from tallgrass.identity.contents import hdf5_files
from tallgrass.store.arrays import FORMAT_KEY
from tallgrass.store.listing import Listing, reaching
from tallgrass.store.remote import AnyPath, RemotePath, as_path

T = TypeVar("T")

SPARSE_KINDS = ("csr_matrix", "csc_matrix")
_FAULTS = (ValueError, TypeError, LookupError, OSError, RuntimeError)


class Member(NamedTuple):
    """An array, or a sparse matrix's group, at `name` in a container. The name is empty for the root.

    The `kind` is "Zarr", "HDF5", as NetCDF-4 and AnnData are too, or "NetCDF-3".
    """

    path: AnyPath
    name: str
    kind: str

    @property
    def is_file(self) -> bool:
        return self.kind != "Zarr"

    def __str__(self) -> str:
        return f"{self.path}/{self.name}".rstrip("/")

    def use(self, action: Callable[[Any], T], listing: Listing | None = None) -> T:
        """`action` of the opened node. The `listing` is that of the variable's chunks in Zarr."""

        def attempt(*_: object) -> T:
            with (
                reaching(self),
                _opened(self.path, self.kind, {self.name: listing} if listing else None) as root,
            ):
                return action(root[self.name] if self.name else root)

        try:
            return (
                self.path.call(attempt)
                if isinstance(self.path, RemotePath) and not self.is_file
                else attempt()
            )
        except TallgrassError:
            raise
        except _FAULTS as error:
            kind = "HDF5 or NetCDF-4" if self.kind == "HDF5" else self.kind
            raise InputError(
                f"{self} can't be read as {kind} ({error}). Restore it, or write it again."
            ) from error

    def use_labelled(self, action: Callable[[Any], T]) -> T | None:
        """`action` of the array as xarray opens it, with its coordinates. None if it stands alone."""
        path, (group, _, name) = self.path, self.name.rpartition("/")
        if not name:  # A Zarr array by its own path.
            parent, _, name = str(path).rpartition("/")
            if not is_zarr(path := as_path(parent)):
                return None
        try:
            with reaching(self), _dataset(path, self.kind, group) as dataset:
                # A time of length 1 may stand beside the array, and not among its dimensions.
                lone = {
                    dim: 0
                    for dim, size in dataset.sizes.items()
                    if size == 1 and dim not in dataset[name].dims
                }
                scalars = [key for key, each in dataset.data_vars.items() if not each.ndim]
                return action(dataset.set_coords(scalars).isel(lone)[name])
        except TallgrassError:
            raise
        except _FAULTS as error:
            raise InputError(
                f"xarray can't read the coordinates of {self} ({error}). Correct them or, to take its cells "
                "by position, pass a Dask array of it."
            ) from error


def has_dimensions(variable: Member, array: Any) -> bool:
    """Whether they have names. Those of our own stores have no coordinates."""
    if variable.kind == "HDF5":
        return "DIMENSION_LIST" in array.attrs and all(map(len, array.dims))
    return variable.is_file or (bool(_zarr_dimensions(array)) and FORMAT_KEY not in array.attrs)


def list_variable(variable: Member) -> tuple[Listing, ...]:
    """The files that hold its values: its own first."""
    path, name, kind = variable
    own = Listing.of(path if variable.is_file else path / name)
    if kind != "HDF5" or isinstance(path, RemotePath):
        return (own,)
    others = variable.use(lambda node: hdf5_files(node) if hasattr(node, "shape") else [])
    return own, *(Listing.of(each) for each in others if each != path)


def find_variable(path: AnyPath, kind: str, wanted: str | None, known: list[str] | None = None) -> Member:
    """The wanted variable, or else the only one that is data. `known` lists the arrays, if that is known."""
    root = Member(path, "", kind)
    return root._replace(
        name=choose(dict.fromkeys(known, True) if known else root.use(variables), wanted, path)
    )


def choose(found: dict[str, bool], wanted: str | None, path: object) -> str:
    """AnnData's layers go by their own names too."""
    for name in () if wanted is None else (wanted.strip("/"), f"layers/{wanted}"):
        if name in found:
            return name
    names = sorted(name for name, is_data in found.items() if is_data) or sorted(found)
    if wanted is None and len(names) == 1:
        return names[0]
    if not names:
        raise InputError(f"{path} holds no arrays. Check the path.")
    fault = "holds several arrays" if wanted is None else f'has no array "{wanted}", only'
    raise InputError(f"{path} {fault}: {quoted(names)}. Name one with variable (--variable).")


def text_attribute(node: Any, name: str) -> str:
    value = node.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def variables(root: Any) -> dict[str, bool]:
    """Whether each array is data, as opposed to coordinates and annotations."""
    nodes = dict(_nodes(root, "", 8))
    if text_attribute(root, "encoding-type") == "anndata":
        return {name: name == "X" for name in nodes}
    labels = set()
    for node in (root, *nodes.values()):
        labels |= {
            word
            for key in ("coordinates", "bounds", "grid_mapping")
            for word in text_attribute(node, key).split()
        }
        labels |= set(_zarr_dimensions(node))
    return {
        name: name.rpartition("/")[2] not in labels
        and text_attribute(node, "CLASS") != "DIMENSION_SCALE"
        and getattr(node, "shape", None) != ()
        for name, node in nodes.items()
    }


def _zarr_dimensions(node: Any) -> list[str]:
    names = getattr(getattr(node, "metadata", None), "dimension_names", None)
    return list(filter(None, names or node.attrs.get("_ARRAY_DIMENSIONS", ())))


def _nodes(node: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if node is None:  # A link that leads nowhere.
        return
    if hasattr(type(node), "shape") or text_attribute(node, "encoding-type") in SPARSE_KINDS:
        yield name, node
    elif depth and hasattr(node, "keys"):
        # In a file object, HDF5 would follow a link to another file back into the same one.
        is_enclosed = getattr(getattr(node, "file", None), "driver", None) == "fileobj"
        for key in (
            key for key in node if not (is_enclosed and hasattr(node.get(key, getlink=True), "filename"))
        ):
            yield from _nodes(node.get(key), f"{name}/{key}".lstrip("/"), depth - 1)


@contextmanager
def _opened(path: AnyPath, kind: str, listings: dict[str, Listing] | None) -> Iterator[Any]:
    if kind == "Zarr":
        import zarr

        from tallgrass.data.sources.listed_store import ListedStore

        store = ListedStore(_store(path), listings) if listings else _store(path)
        node = zarr.open(store, mode="r")
        # Consolidated metadata goes stale when an array grows. A web server has nothing else to list them by.
        if getattr(node.metadata, "consolidated_metadata", None) and not getattr(path, "is_web", False):
            node = zarr.open_group(store, mode="r", use_consolidated=False)
        yield node
    elif kind == "HDF5":
        try:
            import h5py
        except ImportError:
            raise missing_extra(str(path), "hdf5") from None
        with _file(path) as source, h5py.File(source) as file:
            yield file
    else:
        with _dataset(path, kind, "", decode_cf=False) as dataset:
            yield dataset


@contextmanager
def _dataset(path: AnyPath, kind: str, group: str, **options: Any) -> Iterator[Any]:
    import xarray

    if kind == "Zarr":  # A web server lists nothing, so there only consolidated metadata tells the arrays.
        options |= {"engine": "zarr", "group": group, "consolidated": getattr(path, "is_web", False)}
    elif kind == "HDF5":
        if find_spec("h5netcdf") is None:
            raise missing_extra(str(path), "hdf5")
        options |= {"engine": "h5netcdf", "group": group or None, "phony_dims": "access"}
    else:
        options["engine"] = "scipy"
    options |= {
        "decode_times": False,
        "decode_timedelta": False,
        "create_default_indexes": False,
        "cache": False,
    }
    with (
        nullcontext(_store(path)) if kind == "Zarr" else _file(path) as source,
        xarray.open_dataset(source, **options) as dataset,
    ):
        yield dataset


def _store(path: AnyPath) -> Any:
    import zarr

    if isinstance(path, RemotePath):
        return zarr.storage.FsspecStore.from_url(str(path), {"use_listings_cache": False}, read_only=True)
    return zarr.storage.LocalStore(path, read_only=True)


def _file(path: AnyPath) -> Any:
    return path.open("rb", 1 << 16) if isinstance(path, RemotePath) else nullcontext(path)
