import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from parts.processes import program


@contextmanager
def namespaces(count):
    """Hosts on a bridge of their own. Gives our address there, and each host's by its namespace."""
    tool, tag = program("ip", root=True), os.getpid() % 250
    bridge, network = f"tg{tag}", f"198.18.{tag}"

    def ip(words):
        return subprocess.run([tool, *words.split()], check=True, capture_output=True, text=True).stdout

    def remove(name):
        for pid in ip(f"netns pids {name}").split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip(f"netns delete {name}")

    try:
        ip(f"link add {bridge} type bridge")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"no network can be made here: {error.stderr}")
    with ExitStack() as stack:
        stack.callback(ip, f"link delete {bridge}")
        ip(f"address add {network}.1/24 dev {bridge}")
        ip(f"link set {bridge} up")
        hosts = {f"{bridge}h{number}": f"{network}.{number + 2}" for number in range(count)}
        for name, address in hosts.items():
            ip(f"netns add {name}")
            stack.callback(remove, name)
            ip(f"link add {name} type veth peer name eth0 netns {name}")
            ip(f"link set {name} master {bridge} up")
            ip(f"-n {name} address add {address}/24 dev eth0")
            for device in ("eth0", "lo"):
                ip(f"-n {name} link set {device} up")
        yield f"{network}.1", hosts


def set_link(name, state):
    """Cut a host off with "down", and join it again with "up"."""
    subprocess.run([program("ip"), "link", "set", name, state], check=True)


def on_host(name, hidden):
    """The start of a command that runs there. A host has its own mounts, in which that folder is empty."""
    return [
        program("ip"),
        "netns",
        "exec",
        name,
        "sh",
        "-c",
        'mount -t tmpfs tmpfs "$0" && exec "$@"',
        hidden,
    ]
