"""The time from a new process to a fitted model. Run as a module, this file is that process."""

import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import fastelbo as fe

from . import peers, workloads


def time_new_process(library, name, data_directory, **environment):
    """Seconds for a new Python process to fit a workload with "fastelbo" or "numpyro"."""
    command = [
        sys.executable,
        "-m",
        __name__,
        library,
        name,
        *([Path(data_directory).resolve()] if data_directory else []),
    ]
    start = perf_counter()
    subprocess.run(command, cwd=Path(__file__).parent.parent, env=os.environ | environment, check=True)
    return perf_counter() - start


def _fit_workload(library, name, data_directory=None):
    workload = workloads.load_workload(name, data_directory)
    if library == "fastelbo":
        fe.fit(workload.model(), seed=0, progress=False)
    else:
        peers.import_peer(library).fit_workload(workload)


if __name__ == "__main__":
    _fit_workload(*sys.argv[1:])
