"""The `demo` command."""

from pathlib import Path

from tallgrass.cli import exits
from tallgrass.cli.where import Where
from tallgrass.demo.tour import flights_file, tour


def demo(*, out: str = "tallgrass-demo", cluster: str | None = None, workers: int | None = None) -> int:
    """Run the main job on real data: the 2013 New York flights, and 4,096 chains on eight schools.

    Args:
        out: The folder for the job folders. A second run finds them finished.
        cluster: A scheduler's address. Without it a local cluster starts.
        workers: The local cluster's number of workers.
    """
    flights = flights_file()
    with Where(cluster, workers).client_for(None) as client:
        for title, result in tour(flights, Path(out), client):
            print(f"\n== {title}\n{result}", flush=True)
    print(f"\nThe job folders are in {out}. Try: tallgrass show {Path(out, 'regress')}")
    return exits.DONE
