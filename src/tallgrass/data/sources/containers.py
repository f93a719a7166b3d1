"""Opening a Zarr store or an HDF5 file, such as NetCDF-4 or AnnData, and finding the variable in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from tallgrass.data.source import quoted
from tallgrass.errors import InputError, TallgrassError, missing_extra
from tallgrass.identity.files import hdf5_files
from tallgrass.store.listing import Listing, reaching
from tallgrass.store.remote import AnyPath, RemotePath

T = TypeVar("T")

SPARSE_KINDS = ("csr_matrix", "csc_matrix")


class Member(NamedTuple):
    """An array, or a sparse matrix's group, at `name` in a container. The name is empty for the root."""

    path: AnyPath
    name: str
    hdf5: bool

    def __str__(self) -> str:
        return f"{self.path}/{self.name}".rstrip("/")

    def use(self, action: Callable[[Any], T], listing: Listing | None = None) -> T:
        """`action` of the opened node. The `listing` is that of the variable's chunks in Zarr."""

        def attempt(*_: object) -> T:
            with (
                reaching(self),
                _opened(self.path, self.hdf5, {self.name: listing} if listing else None) as root,
            ):
                return action(root[self.name] if self.name else root)

        try:
            return (
                self.path.call(attempt) if isinstance(self.path, RemotePath) and not self.hdf5 else attempt()
            )
        except TallgrassError:
            raise
        except (ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
            kind = "HDF5 or NetCDF-4" if self.hdf5 else "Zarr"
            raise InputError(
                f"{self} can't be read as {kind} ({error}). Restore it, or write it again."
            ) from error


def list_variable(variable: Member) -> tuple[Listing, ...]:
    """The files that hold its values: its own first."""
    path, name, hdf5 = variable
    own = Listing.of(path if hdf5 else path / name)
    if not hdf5 or isinstance(path, RemotePath):
        return (own,)
    others = variable.use(lambda node: hdf5_files(node) if hasattr(node, "shape") else [])
    return own, *(Listing.of(each) for each in others if each != path)


def find_variable(path: AnyPath, hdf5: bool, wanted: str | None, known: list[str] | None = None) -> Member:
    """The wanted variable, or else the only one that is data. `known` lists the arrays, if that is known."""
    root = Member(path, "", hdf5)
    found = dict.fromkeys(known, True) if known else root.use(_variables)
    if wanted is not None and wanted.strip("/") in found:
        return root._replace(name=wanted.strip("/"))
    names = sorted(name for name, is_data in found.items() if is_data) or sorted(found)
    if wanted is None and len(names) == 1:
        return root._replace(name=names[0])
    if not names:
        raise InputError(f"{path} holds no arrays. Check the path.")
    fault = "holds several arrays" if wanted is None else f'has no array "{wanted}", only'
    raise InputError(f"{path} {fault}: {quoted(names)}. Name one with variable (--variable).")


def text_attribute(node: Any, name: str) -> str:
    value = node.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _variables(root: Any) -> dict[str, bool]:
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
        labels |= set(node.attrs.get("_ARRAY_DIMENSIONS", ()))
        labels |= set(getattr(getattr(node, "metadata", None), "dimension_names", None) or ())
    return {
        name: name.rpartition("/")[2] not in labels and text_attribute(node, "CLASS") != "DIMENSION_SCALE"
        for name, node in nodes.items()
    }


def _nodes(node: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if hasattr(node, "shape") or text_attribute(node, "encoding-type") in SPARSE_KINDS:
        yield name, node
    elif depth and hasattr(node, "keys"):
        for key in node:
            yield from _nodes(node[key], f"{name}/{key}".lstrip("/"), depth - 1)


@contextmanager
def _opened(path: AnyPath, hdf5: bool, listings: dict[str, Listing] | None) -> Iterator[Any]:
    if not hdf5:
        import zarr

        from tallgrass.data.sources.listed_store import ListedStore

        store: Any
        if isinstance(path, RemotePath):
            store = zarr.storage.FsspecStore.from_url(str(path), read_only=True)
        else:
            store = zarr.storage.LocalStore(path, read_only=True)
        yield zarr.open(ListedStore(store, listings) if listings else store, mode="r")
        return
    try:
        import h5py
    except ImportError:
        raise missing_extra(str(path), "hdf5") from None
    with (
        path.open("rb", 1 << 16) if isinstance(path, RemotePath) else nullcontext(path) as source,
        h5py.File(source) as file,
    ):
        yield file
