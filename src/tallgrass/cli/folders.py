"""Commands on a job folder."""

from tallgrass.api.loading import stored_result
from tallgrass.cli import status
from tallgrass.cli.output import print_result


def show(out: str, *, json: bool = False) -> int:
    """Print the result in a job folder.

    Args:
        out: The job folder.
        json: Print the result as JSON.
    """
    print_result(stored_result(out), json=json)
    return status.DONE
