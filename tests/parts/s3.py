import json
from contextlib import ExitStack, suppress

import pytest

from parts.processes import eventually, free_ports, listens, program, running

KEY, SECRET = "tallgrass-test-key", "tallgrass-test-secret-7f3a"


class S3Server:
    """SeaweedFS with one bucket. Only its S3 port is on `host`. `prefix` runs it in a namespace."""

    def __init__(self, folder, host="127.0.0.1", prefix=()):
        weed, self.s3fs = program("weed"), pytest.importorskip("s3fs")
        self.folder, self.host, self._stack = folder, host, ExitStack()
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        self._command = [
            *(*prefix, weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.ip.bind={host}", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-master.peers=none"),
            "-master.telemetry=false",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{host}:{self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": host,
            "no_proxy": host,
        }

    @property
    def files(self):
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return self.s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)

    def start(self):
        self._stack.enter_context(running(self._command, self.folder / "log", cwd=self.folder))
        eventually(lambda: listens(self.host, self.port))
        eventually(self._is_ready)

    def kill(self):
        self._stack.close()

    def _is_ready(self):
        with suppress(OSError):
            self.files.makedirs("bucket", exist_ok=True)
            self.files.pipe_file("bucket/ready", b"yes" * 1000)
            return True
        return False


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """An empty place on the server, as a URL. This process and those that it starts have the test keys."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.s3fs.S3FileSystem.clear_instance_cache()
    return f"s3://bucket/{tmp_path.name}"
