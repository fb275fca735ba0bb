"""The CPU time that an import spends comparing its translation with NumPyro or PyMC."""

import time
from unittest import mock

import numpyro

import fastelbo as fe
from fastelbo.interop import translated
from fastelbo.interop.verification import verify_translation

from . import pymc_workloads, report, workloads
from .peers.numpyro import to_numpyro_model

MAX_SECONDS = 1.0


def time_check(import_model, *args):
    durations = []

    def verify_and_time(*arguments):
        start = time.process_time()
        verify_translation(*arguments)
        durations.append(time.process_time() - start)

    with mock.patch.object(translated, "verify_translation", verify_and_time):
        model = import_model(*args)
    if not isinstance(model, fe.Model):
        raise SystemExit(f"the import does not run on fastelbo's kernels:\n{model}")
    return durations[0]


def main():
    numpyro.enable_validation(True)  # NumPyro's default, which the peer module turns off
    rows, max_seconds = [], 0.0
    for name in workloads.NAMES:
        function, args = workloads.load_workload(name)
        seconds = [time_check(fe.from_numpyro, to_numpyro_model(function), *args)]
        if name in pymc_workloads.BY_NAME:
            seconds.append(time_check(fe.from_pymc, pymc_workloads.build_model(name, args)))
        rows.append([name, *(f"{x:.2f}" for x in seconds), ""][:3])
        max_seconds = max(max_seconds, *seconds)
    print(report.format_table(["workload", "NumPyro, in s", "PyMC, in s"], rows), end="\n\n")
    print(report.format_targets([report.check_maximum("the slowest check", max_seconds, MAX_SECONDS, " s")]))


if __name__ == "__main__":
    main()
