"""What format a file has, by its name and its first bytes."""

from tallgrass.data.files import is_zarr
from tallgrass.errors import InputError, Unavailable
from tallgrass.store.remote import AnyPath, RemotePath


def _by_word(table: dict[str, str]) -> dict[str, str]:
    return {word: name for name, words in table.items() for word in words.split()}


_SUFFIXES = _by_word(
    {
        "npy": ".npy",
        "npz": ".npz",
        "Matrix Market": ".mtx",
        "HDF5": ".h5 .hdf5 .hdf .h5ad .nc .nc4",
        "Parquet": ".parquet .parq .pq",
        "Arrow": ".arrow .arrows .feather .ipc",
        "text": ".csv .tsv",
    }
)
_MAGIC = {
    b"PAR1\x15": "Parquet",  # With the first byte of a page's header.
    b"\x89HDF\r": "HDF5",
    b"CDF\x01": "NetCDF-3",
    b"CDF\x02": "NetCDF-3",
    b"ARROW1": "Arrow",
    b"FEA1\0": "Arrow",
    b"\x93NUMPY": "npy",
    b"%%MatrixMarket": "Matrix Market",
}
_COMPRESSIONS = {".gz": b"\x1f\x8b", ".bz2": b"BZh91AY", ".xz": b"\xfd7zXZ", ".zip": b"PK\x03\x04"}
_FOREIGN_SUFFIXES = _by_word(
    {
        "Excel": ".xls .xlsx .xlsm .xlsb",
        "OpenDocument": ".ods",
        "JSON": ".json .jsonl .ndjson .geojson",
        "XML": ".xml .graphml .gexf",
        "HTML": ".html .htm",
        "GML": ".gml",
        "pickle": ".pkl .pickle .joblib",
        "MATLAB": ".mat",
        "tar": ".tar .tgz",
        "Zstandard": ".zst",
        "SAS": ".sas7bdat",
        "R": ".rds .rda .rdata .fst",
        "ORC": ".orc",
        "GRIB": ".grib .grib2 .grb .grb2",
        "FITS": ".fits",
        "PyTorch": ".pt .pth .safetensors",
    }
)
_FOREIGN_MAGIC = {
    b"\xd0\xcf\x11\xe0": "Excel",
    b"<stata_dta>": "Stata",
    **{bytes([release, order, 1]): "Stata" for release in range(102, 116) for order in (1, 2)},
    bytes(12) + b"\xc2\xea\x81\x60": "SAS",
    b"HEADER RECORD*******": "SAS transport",
    b"$FL2": "SPSS",
    b"$FL3": "SPSS",
    b"CDF\x05": "CDF-5 NetCDF",
    b"\x0e\x03\x13\x01": "HDF4",
    b"SQLite format 3\0": "SQLite",
    b"Obj\x01": "Avro",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"%PDF-": "PDF",
    b"\x89PNG": "PNG",
    b"II*\0": "TIFF",
    b"*Vertices ": "Pajek",
}
# Text may have these suffixes too, so they count only for a file that is not text.
_BINARY_SUFFIXES = _by_word({"Stata": ".dta", "SPSS": ".sav .zsav", "SAS": ".xpt", "DuckDB": ".duckdb .ddb"})


def format_of(path: AnyPath) -> str:
    named, suffix = by_suffix(path), path.suffix.lower()
    if isinstance(path, RemotePath) and named and suffix != ".nc":
        return named  # Looking closer would cost several requests for each part.
    if is_zarr(path):
        return "Zarr"
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which can't be read twice. Save the data to a file.")
    head = _head(path)
    if found := _marked(head, _MAGIC):
        return found
    binary = _BINARY_SUFFIXES.get(suffix) if b"\0" in head else None
    if foreign := _FOREIGN_SUFFIXES.get(_inner_suffix(path)) or _marked(head, _FOREIGN_MAGIC) or binary:
        raise InputError(
            f"{path}: Tallgrass does not read {foreign} files. Save it as CSV, Parquet, .npy or Zarr, "
            "or load it "
            "and pass the data frame, array or graph."
        )
    packed = _marked(head, {magic: each for each, magic in _COMPRESSIONS.items()})
    if packed and named != "npz" and (packed != suffix or named not in (None, "text", "Matrix Market")):
        kind = "an Excel workbook or another zip archive" if packed == ".zip" else f"compressed, as {packed}"
        raise InputError(f"{path} is {kind}. Unpack it or, if it holds text, end its name in {packed}.")
    return named or "text"


def by_suffix(path: AnyPath) -> str | None:
    return _SUFFIXES.get(_inner_suffix(path))


def known_format(path: AnyPath) -> str | None:
    """By its first bytes alone."""
    return _marked(_head(path), _MAGIC)


def _inner_suffix(path: AnyPath) -> str:
    return next((each for each in map(str.lower, reversed(path.suffixes)) if each not in _COMPRESSIONS), "")


def _marked(head: bytes, names: dict[bytes, str]) -> str | None:
    return next((name for magic, name in names.items() if head.startswith(magic)), None)


def _head(path: AnyPath) -> bytes:
    try:
        with path.open("rb", buffering=256) as file:
            return file.read(256)
    except OSError as error:
        raise Unavailable(f"{path} can't be read: {error.strerror}.") from error
