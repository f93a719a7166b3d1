import os
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from parts.processes import eventually, free_ports, running


@pytest.fixture
def gateway(s3, s3_server, tmp_path, monkeypatch):
    """The address of a Dask Gateway with its local back end, and Dask's own settings.

    Each cluster has a folder of its own, and of ours knows only the keys of the S3 server.
    """
    pytest.importorskip("dask_gateway")
    pytest.importorskip("dask_gateway_server")
    folder, (public, private) = tmp_path / "gateway", free_ports(2)
    (folder / "clusters").mkdir(parents=True)
    quiet = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    (folder / "config.py").write_text(f"""
from dask_gateway_server.options import Float, Options

c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.DaskGateway.address = "127.0.0.1:{private}"
c.Proxy.address = "127.0.0.1:{public}"
c.UnsafeLocalBackend.clusters_directory = {str(folder / "clusters")!r}
# The same bits need the same BLAS kernels, which these choose.
c.UnsafeLocalBackend.inherited_environment = ["PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]
c.UnsafeLocalBackend.cluster_status_period = 1
c.UnsafeLocalBackend.cluster_options = Options(
    Float("worker_memory", 2), handler=lambda options: {{"worker_memory": int(options.worker_memory * 1e9)}}
)
c.LocalClusterConfig.scheduler_cmd = ["dask", "scheduler"]
c.LocalClusterConfig.worker_cmd = ["dask", "worker"]
c.LocalClusterConfig.environment = {s3_server.environment | quiet!r}
""")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with running(
        ["dask-gateway-server", "--config", folder / "config.py"], folder / "log", cwd=folder
    ) as server:
        eventually(lambda: _answers(public))
        yield f"http://127.0.0.1:{public}"
        # It stops its clusters first, which are not in its process group.
        server.terminate()
        server.wait(60)


def _answers(port):
    """Its proxy listens before it has a route."""
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    return False
