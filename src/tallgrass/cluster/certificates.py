"""Certificates by which a scheduler, its workers and its clients know one another."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distributed.security import Security

from tallgrass.errors import InputError, missing_extra

AUTHORITY = "authority"
ROLES = ("scheduler", "worker", "client")
_VALID = datetime.timedelta(days=825)


def make_certificates(folder: Path) -> None:
    """Write `authority.pem` and, for each role, its key and certificate in one file.

    The authority's key is not kept, so nobody can sign another certificate.
    """
    try:
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError:
        raise missing_extra("Making certificates", "cluster") from None
    if any(pem_file(folder, name).exists() for name in (AUTHORITY, *ROLES)):
        raise InputError(f"{folder} already holds certificates, which are left alone. Choose another folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    signer = ec.generate_private_key(ec.SECP256R1())
    for name in (*ROLES, AUTHORITY):
        key = signer if name == AUTHORITY else ec.generate_private_key(ec.SECP256R1())
        pem = _certificate(name, key, signer).public_bytes(serialization.Encoding.PEM)
        if name != AUTHORITY:
            pem += key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        write_private(pem_file(folder, name), pem)


def pem_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.pem"


def write_private(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def security(pems: Mapping[str, Any], role: str) -> Security:
    """For a process in one role, given each name's file or its text. It also connects as a client."""
    own = {f"tls_{each}_{part}": str(pems[role]) for each in ROLES for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=str(pems[AUTHORITY]), **own)


def pem_files(folder: Path, role: str) -> dict[str, Path]:
    files = {name: pem_file(folder, name) for name in (AUTHORITY, role)}
    for path in files.values():
        if not path.is_file():
            raise InputError(f"{path} is missing. Make a set with: tallgrass certificates FOLDER")
    return files


def _certificate(name: str, key: Any, signer: Any) -> Any:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes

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
    )
