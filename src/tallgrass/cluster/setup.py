"""A cluster set-up, as written in a TOML file."""

import difflib
import shlex
import sys
import tomllib
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tallgrass.cluster.memory import memory_limit
from tallgrass.credentials import host_with_secret
from tallgrass.errors import InputError

KINDS = ("local", "ssh", "slurm", "gateway")
# Is told how to end a scheduler as soon as one exists, in case the rest of the start fails.
Begun = Callable[[Callable[[], object]], object]


@dataclass(frozen=True)
class Setup:
    """The keys are described in docs/clusters.md."""

    kind: str = "local"
    state: str = ""
    workers: int | None = None
    memory: str | None = None
    tls: bool = True
    certificates: str | None = None
    port: int = 0
    interface: str | None = None
    dashboard: str = "127.0.0.1:8787"
    python: str = sys.executable
    prologue: list[str] = field(default_factory=list)
    scheduler: str | None = None
    hosts: list[str] = field(default_factory=list)
    ssh_options: list[str] = field(default_factory=list)
    jobs: int = 1
    walltime: str = "01:00:00"
    scheduler_walltime: str = "24:00:00"
    scheduler_memory: str = "4GB"
    directives: list[str] = field(default_factory=list)
    scheduler_directives: list[str] | None = None
    address: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def node_command(self) -> str:
        """Shell lines that start `tallgrass.cluster.node`."""
        return "\n".join([*self.prologue, f"exec {shlex.quote(self.python)} -m tallgrass.cluster.node"])

    @property
    def state_folder(self) -> Path:
        return Path(self.state)

    @property
    def scheduler_file(self) -> Path:
        return self.state_folder / "scheduler.json"

    @property
    def certificate_folder(self) -> Path:
        return Path(self.certificates) if self.certificates else self.state_folder / "certificates"


def read_setup(path: Path) -> Setup:
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read as a cluster set-up: {error}.") from None
    hints = typing.get_type_hints(Setup)
    for key, value in given.items():
        if key not in hints:
            near = difflib.get_close_matches(key, hints) or list(hints)
            raise InputError(f'{path}: there is no key "{key}". Try: {", ".join(near)}.')
        hint = typing.get_args(hints[key])[0] if type(None) in typing.get_args(hints[key]) else hints[key]
        kind = typing.get_origin(hint) or hint
        if not isinstance(value, kind) or (kind is list and not all(isinstance(each, str) for each in value)):
            wanted = {list: "a list of strings", dict: "a table"}.get(kind, kind.__name__)
            raise InputError(f"{path}: {key} must be {wanted}, not {value!r}.")
    given.setdefault("state", f"~/.tallgrass/{path.stem}")
    for key in given.keys() & {"state", "certificates"}:
        given[key] = str((path.parent / Path(given[key]).expanduser()).resolve())
    setup = Setup(**given)
    if setup.kind not in KINDS:
        raise InputError(f'{path}: kind must be one of {", ".join(KINDS)}, not "{setup.kind}".')
    if setup.kind == "ssh" and not setup.hosts:
        raise InputError(f'{path}: name the workers\' machines, as in hosts = ["node1", "node2"].')
    if setup.kind == "slurm" and not (setup.workers and setup.memory):
        raise InputError(f"{path}: Slurm needs workers and memory, to size each job.")
    if setup.kind == "gateway" and setup.memory:
        raise InputError(f"{path}: a gateway sizes its own workers. In place of memory, use its options.")
    if setup.address and host_with_secret(setup.address):
        raise InputError(f"{path}: the address holds a credential. Put that in Dask's configuration.")
    memory_limit(setup.workers, setup.memory)
    return setup
