"""Certificates by which a scheduler, its workers and its clients know one another."""

import datetime
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.security import Security

from tallgrass.cluster.tls import ClearingSecurity
from tallgrass.errors import InputError

AUTHORITY = "authority"
ROLES = ("scheduler", "worker", "client")
_VALID, _RENEWED_WITHIN = datetime.timedelta(days=825), datetime.timedelta(days=90)


def new_certificates() -> dict[str, str]:
    """The authority's certificate and, for each role, its certificate and key in one text.

    The authority's key is not kept, so nobody can sign another certificate.
    """
    signer = ec.generate_private_key(ec.SECP256R1())
    pems = {AUTHORITY: _certificate(AUTHORITY, signer, signer)}
    for role in ROLES:
        key = ec.generate_private_key(ec.SECP256R1())
        pems[role] = _certificate(role, key, signer) + key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    return {name: pem.decode() for name, pem in pems.items()}


def make_certificates(folder: Path) -> None:
    if any(pem_file(folder, name).exists() for name in (AUTHORITY, *ROLES)):
        raise InputError(f"{folder} already holds certificates, which are left alone. Choose another folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, pem in new_certificates().items():
        write_private(pem_file(folder, name), pem.encode())


def ensure_certificates(folder: Path) -> None:
    """Make a set if the folder has none, or one that will soon expire. Of two callers at once, one wins."""
    authority = pem_file(folder, AUTHORITY)
    if authority.exists():
        expiry = x509.load_pem_x509_certificate(authority.read_bytes()).not_valid_after_utc
        if expiry > datetime.datetime.now(datetime.UTC) + _RENEWED_WITHIN:
            return
        for name in (*ROLES, AUTHORITY):
            pem_file(folder, name).unlink(missing_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        make_certificates(draft)
        # It fails if a rival has filled the folder. A file that is still missing is named when it is read.
        with suppress(OSError):
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def pem_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.pem"


def write_private(path: Path, data: bytes) -> None:
    """The file is a new one, since others may hold an older one open."""
    handle, draft = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(handle, "wb") as file:
        file.write(data)
    Path(draft).replace(path)


def security(pems: Mapping[str, Any], role: str) -> Security:
    """For a process in one role, given each name's file or its text. It also connects as a client."""
    own = {f"tls_{each}_{part}": str(pems[role]) for each in ROLES for part in ("cert", "key")}
    own |= {"tls_ca_file": str(pems[AUTHORITY])}
    return ClearingSecurity(require_encryption=True, **own)  # type: ignore[no-untyped-call]


def pem_files(folder: Path, role: str) -> dict[str, Path]:
    files = {name: pem_file(folder, name) for name in (AUTHORITY, role)}
    for path in files.values():
        if not path.is_file():
            raise InputError(f"{path} is missing. Make a set with: tallgrass certificates FOLDER")
    return files


def _certificate(name: str, key: Any, signer: Any) -> bytes:
    def named(text: str) -> Any:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"tallgrass {text}")])

    signs, now = name == AUTHORITY, datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(named(name))
        .issuer_name(named(AUTHORITY))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + _VALID)
        .add_extension(x509.BasicConstraints(ca=signs, path_length=None), critical=True)
        .add_extension(
            x509.KeyUsage(True, False, False, False, False, signs, signs, False, False), critical=True
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
        .sign(signer, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
