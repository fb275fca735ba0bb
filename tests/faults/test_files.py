"""The kernel cache and checkpoints, when processes race or are killed."""

import os
import signal

import fault_cases as cases
import numpy as np
import pytest

import fastelbo as fe

GRADIENT = "print(cases.make_model().log_density_and_grad(np.ones((2, 5)))[1].tolist())"
# The process is killed at its Nth rename: the new file is written, and the old one not yet replaced.
KILL_AT_RENAME = """
import os, signal
renames = iter(range({}))
def kill_at_rename(event, _):
    if event == "os.rename" and next(renames, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
sys.dont_write_bytecode = True
sys.addaudithook(kill_at_rename)
"""
needs_sigkill = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")


@needs_sigkill
def test_a_cache_survives_a_killed_writer_a_race_and_truncation(tmp_path):
    def start_with_cache(code):
        return cases.start_script(code, FASTELBO_CACHE_DIR=str(tmp_path))

    expected = str(cases.make_model().log_density_and_grad(np.ones((2, 5)))[1].tolist())
    with start_with_cache(KILL_AT_RENAME.format(0) + GRADIENT) as process:
        assert process.wait(300) == -signal.SIGKILL
    assert [path.suffix for path in (tmp_path / "kernels").iterdir()] == [".partial"]

    assert [
        cases.read_output(process) for process in [start_with_cache(GRADIENT), start_with_cache(GRADIENT)]
    ] == [expected] * 2

    (entry,) = (tmp_path / "kernels").glob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:500])
    assert cases.read_output(start_with_cache(GRADIENT)) == expected
    assert entry.stat().st_size > 500


@needs_sigkill
def test_a_fit_killed_while_it_writes_a_checkpoint_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "fit.checkpoint"
    uninterrupted = fe.fit(
        cases.make_model(), guide=cases.grouped_guide, seed=0
    )  # which also leaves its kernels in the cache
    code = (
        KILL_AT_RENAME.format(2)
        + "fe.fit(cases.make_model(), guide=cases.grouped_guide, seed=0, checkpoint=sys.argv[1])"
    )
    with cases.start_script(code, path) as process:
        assert process.wait(300) == -signal.SIGKILL
    assert path.exists()

    resumed = fe.fit(cases.make_model(), guide=cases.grouped_guide, seed=0, checkpoint=path)
    np.testing.assert_array_equal(resumed.q.params["loc"], uninterrupted.q.params["loc"])

    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="damaged"):
        fe.fit(cases.make_model(), guide=cases.grouped_guide, seed=0, checkpoint=path)
