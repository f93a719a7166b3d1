import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from parts.processes import eventually, free_ports, listens, program, running


def make_keys(folder):
    """A host key and a user's key. Gives the options with which `ssh` uses them."""
    for name in ("host", "user"):
        subprocess.run(
            [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True
        )
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    return ["-F", "none", "-i", str(folder / "user"), "-o", f"UserKnownHostsFile={folder / 'known'}"]


@contextmanager
def sshd(folder, host="127.0.0.1", port=None, environment=(), prefix=()):
    """Gives the port. `prefix` is a command that runs the server, as in another namespace."""
    server, port = program("sshd", root=True), port or free_ports(1)[0]
    Path("/run/sshd").mkdir(exist_ok=True)
    home = folder / f"home-{host}"
    home.mkdir()
    # The hosts are to have our kind of CPU, as BLAS sees it.
    ours = {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}
    variables = " ".join(
        f"{name}={value}" for name, value in {**ours, **dict(environment), "HOME": home}.items()
    )
    settings = [f"ListenAddress={host}:{port}", f"AuthorizedKeysFile={folder / 'user.pub'}", "StrictModes=no"]
    settings += ["PidFile=none", "PasswordAuthentication=no", "UsePAM=yes", f"SetEnv={variables}"]
    command = [*prefix, server, "-D", "-e", "-f", "/dev/null", "-h", folder / "host"]
    with running([*command, *(f"-o{each}" for each in settings)], folder / f"sshd-{host}.log"):
        eventually(lambda: listens(host, port))
        yield port
