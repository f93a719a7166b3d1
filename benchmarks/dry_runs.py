"""What `--dry-run` says of a worker's memory and of the files, beside what each operation takes."""

import os
import re
import sys
import warnings
from pathlib import Path

from every_operation import calls, with_out
from harness import Row, fresh

import tallgrass as tg
from tallgrass.cluster.local import local_cluster
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.estimate import estimate


def highest_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(call):
    """Submitted to one fresh worker, which then holds the job's driver too."""
    function, arguments, options = with_out(call, out := fresh("dry"))
    said = estimate(Call(function, function._operation.bind(*arguments, **options)))
    with local_cluster(1) as client, warnings.catch_warnings(action="ignore"):
        tg.submit(function, *arguments, **options, client=client).result()
        (peak,) = client.run(highest_memory).values()
    return said, peak, sum(len(files) for _, _, files in os.walk(out))


def rows():
    ratios = {"a worker's memory": {}, "the files": {}}
    for name, call in calls(1).items():
        said, peak, files = measured(call())
        print(
            f"{name}: {said.worker_memory / 1e6:.0f} of {peak / 1e6:.0f} MB, {said.files} of {files} files",
            file=sys.stderr,
        )
        ratios["a worker's memory"][name], ratios["the files"][name] = (
            said.worker_memory / peak,
            said.files / files,
        )
    for work, found in ratios.items():
        low, high = min(found, key=found.get), max(found, key=found.get)
        yield Row(
            f"the dry run's figure for {work}, over {len(found)} calls of all operations",
            "the measured one",
            "",
            "",
            f"{found[low]:.2f}x to {found[high]:.2f}x",
            "within 2x",
            found[low] >= 0.5 and found[high] <= 2,
            f"lowest for `{low}`, highest for `{high}`",
        )
