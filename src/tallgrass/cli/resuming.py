"""The `resume` command."""

import shlex
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

import tallgrass
from tallgrass.api.jobs import Job
from tallgrass.cli.commands import run_command
from tallgrass.display.tables import cell_text
from tallgrass.errors import InputError
from tallgrass.registry import OPERATIONS
from tallgrass.store.attempts import latest_command
from tallgrass.store.job import open_folder


def resume(
    out: str,
    *,
    cluster: str | None = None,
    workers: int | None = None,
    memory: str | None = None,
    detach: bool | None = None,
    json: bool | None = None,
) -> int:
    """Give a job's command again, in the directory where it was given. That runs any model that it names.

    Args:
        out: The job folder.
        cluster: Where to run it, in place of what the command said.
        workers: The local cluster's number of workers.
        memory: The memory limit of each local worker, such as 2GB.
        detach: Whether to hand the job to the cluster and return at once. By default, as the command did.
        json: Print the result as JSON.
    """
    folder, is_done = open_folder(out), Job(out).status().state == "done"
    command = latest_command(folder)
    names = {entry.command: name for name, entry in OPERATIONS.items()}
    if command is None or not command.words or command.words[0] not in names:
        raise InputError(
            f"The job in {out} was not last given as a command. Run its program again to resume it."
        )
    if not Path(command.directory).is_dir():
        raise InputError(
            f"The command was given in {command.directory}, which is not here. Give it again where its paths "
            f"lead: tallgrass {cell_text(shlex.join(command.words))}"
        )
    if cluster is not None and Path(cluster).expanduser().is_file():
        cluster = str(Path(cluster).expanduser().absolute())
    wanted = {"cluster": cluster, "workers": workers, "memory": memory, "detach": detach, "json": json}
    replaced = {"workers", "memory"} if cluster else {"cluster"} if workers or memory else set()

    def revise(given: dict[str, Any]) -> dict[str, Any]:
        given = {name: each for name, each in given.items() if name not in replaced}
        # The folder may have been moved, and an overwrite that has ended is not to be done again.
        given |= {"out": folder.location} | ({"overwrite": False} if is_done else {})
        return given | {name: each for name, each in wanted.items() if each is not None}

    print(f"Resuming: tallgrass {cell_text(shlex.join(command.words))}", file=sys.stderr)
    with chdir(command.directory):
        return run_command(
            command.words[0], getattr(tallgrass, names[command.words[0]]), command.words[1:], revise
        )
