"""A cluster that a Dask Gateway runs. Dask's configuration says who the user is, so no token passes here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import distributed

from tallgrass.cluster.setup import Begun, Setup
from tallgrass.errors import InputError, JobError, missing_extra

# In a scheduler file of ours, the cluster's name at the gateway.
NAME_KEY = "gateway_cluster"


def start(setup: Setup, begun: Begun) -> dict[str, Any]:
    with _gateway(setup) as gateway:
        name = gateway.submit(**setup.options)
        begun(partial(stop, setup, name))
        while (report := gateway.get_cluster(name)).status.name == "PENDING":
            time.sleep(0.5)
        if report.status.name != "RUNNING":
            raise JobError(f"The cluster {name} did not start. The gateway's log says why.")
        gateway.scale_cluster(name, setup.workers or 1)
        return {"address": report.scheduler_address, "link": report.dashboard_link, NAME_KEY: name}


def is_running(setup: Setup, name: str) -> bool:
    with _gateway(setup) as gateway:
        return name in (each.name for each in gateway.list_clusters("running"))


def connect(setup: Setup, name: str) -> distributed.Client:
    if not is_running(setup, name):
        raise JobError(f"The cluster {name} is not running.")
    with _gateway(setup) as gateway:
        report = gateway.get_cluster(name)
    try:
        return distributed.Client(report.scheduler_address, security=report.security, set_as_default=False)
    except OSError as error:
        raise JobError(f"The scheduler of the cluster {name} does not answer: {error}") from error


def stop(setup: Setup, name: str) -> None:
    with _gateway(setup) as gateway:
        gateway.stop_cluster(name)


@contextmanager
def _gateway(setup: Setup) -> Iterator[Any]:
    try:
        import aiohttp
        import dask_gateway
    except ImportError:
        raise missing_extra("Dask Gateway", "gateway") from None

    class Gateway(dask_gateway.Gateway):  # type: ignore[misc]
        def __del__(self) -> None:
            """The library's would close it a second time, which prints a traceback."""

    where = setup.address or "that Dask's configuration names"
    try:
        with Gateway(setup.address) as gateway:
            yield gateway
    except (
        OSError,
        aiohttp.ClientError,
        dask_gateway.GatewayClusterError,
        dask_gateway.GatewayServerError,
    ) as error:
        raise JobError(
            f"The gateway {where} failed: {error}. Check its address, and your credentials."
        ) from error
    except ValueError as error:
        raise InputError(f"The gateway {where} can't be used as the set-up says: {error}") from error
