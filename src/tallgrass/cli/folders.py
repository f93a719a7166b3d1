"""Commands on a job folder."""

from json import dumps

from tallgrass.api.jobs import Job
from tallgrass.cli import exits
from tallgrass.cli.output import exit_status, print_result
from tallgrass.engine.jobs.loading import stored_result


def show(out: str, *, json: bool = False) -> int:
    """Print the result in a job folder.

    Args:
        out: The job folder.
        json: Print the result as JSON.
    """
    print_result(stored_result(out), json=json)
    return exits.DONE


def status(out: str, *, json: bool = False) -> int:
    """Tell whether a job is running, done, failed, cancelled or interrupted, and how far it has come.

    Args:
        out: The job folder.
        json: Print the status as JSON.
    """
    print_result(Job(out).status(), json=json)
    return exits.DONE


def wait(out: str, *, timeout: float | None = None, json: bool = False) -> int:
    """Wait for a job, then print its result and exit as its own command would have.

    Args:
        out: The job folder.
        timeout: Give up after this many seconds. The job goes on.
        json: Print the result as JSON.
    """
    result = Job(out)._wait(timeout, None)
    print_result(result, json=json)
    return exit_status(result)


def cancel(out: str, *, json: bool = False) -> int:
    """Stop a job. Finished work is kept, and the same command resumes it.

    Args:
        out: The job folder.
        json: Print the status as JSON.
    """
    Job(out).cancel()
    return status(out, json=json)


def verify(out: str, *, cluster: str | None = None, json: bool = False) -> int:
    """Check every stored chunk against its checksum, and name those that are damaged.

    Args:
        out: The job folder, or a store that ingest wrote.
        cluster: Read on this cluster, not in this process.
        json: Print the findings as JSON.
    """
    damage = Job(out).verify(client=cluster)
    if json:
        print(dumps({"whole": not damage, "damage": damage}))
    else:
        print(
            *damage, "To repair it, run the job's command again." if damage else f"{out} is whole.", sep="\n"
        )
    return exits.FAILED if damage else exits.DONE
