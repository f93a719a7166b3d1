"""Connecting to a running scheduler, by its address or its scheduler file."""

import json
import ssl
from pathlib import Path

import distributed
from distributed.security import Security

from tallgrass.cluster.certificates import pem_files, security
from tallgrass.errors import InputError, JobError

CONNECT_SECONDS = 5
# In a scheduler file of ours, the folder of the certificates.
CERTIFICATES_KEY = "tallgrass_certificates"


def connect(target: str) -> distributed.Client:
    address, secured = target, None
    if "://" not in target and (target.endswith(".json") or Path(target).expanduser().is_file()):
        address, secured = _read_scheduler_file(Path(target).expanduser())
    unproven = InputError(
        f"The scheduler at {address} takes only clients with its certificate. Give the set-up or the "
        "scheduler file of the cluster in place of the address, or name the certificate in "
        "Dask's configuration."
    )
    if (
        address.startswith("tls://")
        and secured is None
        and not Security().get_tls_config_for_role("client")["cert"]
    ):
        raise unproven
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False, security=secured)
    except ValueError as error:
        raise InputError(f'"{address}" is not a scheduler address such as tls://127.0.0.1:8786.') from error
    except OSError as error:
        if any(
            isinstance(each, ssl.SSLError) for each in (error.__cause__, error.__context__)
        ) or "TLS" in str(error):
            raise unproven from error
        raise JobError(
            f"No scheduler answers at {address}. Check the address, that the scheduler is running and, "
            "if it uses TLS, the certificates."
        ) from error


def _read_scheduler_file(path: Path) -> tuple[str, Security | None]:
    try:
        facts = json.loads(path.read_bytes())
        address = str(facts["address"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is not a scheduler file. Check the path, and that the cluster is running."
        ) from None
    folder = facts.get(CERTIFICATES_KEY)
    return address, folder and security(pem_files(Path(folder), "client"), "client")
