"""The kernel cache saves time and never changes a result, whatever state it is in."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from lane_harness import make_kernel_source, run_kernel

from fastelbo.compiler import cache
from fastelbo.compiler.cpu import jit

KEYS = [f"{k:064x}" for k in range(4)]
SCRIPT = """
import sys
import numpy as np
from lane_harness import jit, run_kernel
out = run_kernel("cholesky(gradient, z, 1)", np.full((1, 4), 9.0), 1)
print(out[0, 0], jit.get_compilation_count(), "numba" in sys.modules)
"""
COLD, WARM = "3.0 1 True", "3.0 0 False"

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions or fork")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTELBO_CACHE_DIR", str(tmp_path))


def start_process():
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True)


def read_output(process):
    return process.communicate(timeout=120)[0].strip()


def run_new_kernel(number=1.0):
    return run_kernel(f"gradient[0] = z[0] + {number}  # {uuid.uuid4()}", np.ones((1, 4)), 1)[0, 0]


def test_concurrent_processes_leave_a_cache_that_needs_no_numba():
    processes = [start_process() for _ in range(3)]
    assert {read_output(process) for process in processes} <= {COLD, WARM}
    assert read_output(start_process()) == WARM
    assert len(list(cache.get_directory().iterdir())) == 2


def test_damaged_entries_are_compiled_again_and_replaced():
    assert read_output(start_process()) == COLD
    for entry in cache.get_directory().iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert read_output(start_process()) == COLD
    assert read_output(start_process()) == WARM


def test_any_change_to_an_entry_is_a_miss():
    cache.write_entry(KEYS[0], b"machine code")
    (entry,) = cache.get_directory().iterdir()
    content = entry.read_bytes()
    for k in range(len(content)):
        for damaged in content[:k], content[:k] + bytes([content[k] ^ 1]) + content[k + 1 :]:
            entry.write_bytes(damaged)
            assert cache.read_entry(KEYS[0]) is None
    entry.write_bytes(content)
    assert cache.read_entry(KEYS[0]) == b"machine code"
    entry.rename(entry.with_stem(KEYS[1]))
    assert cache.read_entry(KEYS[1]) is None


def test_threads_share_one_compilation():
    source, before = make_kernel_source(f"value[0] = 1.0  # {uuid.uuid4()}"), jit.get_compilation_count()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(jit.compile_kernel, [source] * 8, itertools.repeat(4)))) == 1
        assert jit.get_compilation_count() == before + 1
        assert list(pool.map(run_new_kernel, range(8))) == list(range(1, 9))


def test_width_and_processor_are_part_of_the_key(monkeypatch):
    source = make_kernel_source(f"value[0] = 1.0  # {uuid.uuid4()}")
    jit.compile_kernel(source, 4)
    jit.compile_kernel(source, 8)
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    jit.compile_kernel(source, 4)
    assert len(list(cache.get_directory().iterdir())) == 3


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_forked_child_can_compile():
    assert run_new_kernel() == 2
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_new_kernel, [2.0]).get(timeout=60) == 3


def test_an_unusable_directory_is_not_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTELBO_CACHE_DIR", str(tmp_path / "file"))
    assert run_new_kernel() == 2


@posix_only
def test_a_directory_that_others_can_write_to_is_not_trusted():
    cache.write_entry(KEYS[0], b"machine code")
    assert cache.get_directory().stat().st_mode & 0o777 == 0o700
    cache.get_directory().chmod(0o777)
    assert cache.read_entry(KEYS[0]) is None


def test_the_least_recently_used_files_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for key in KEYS[:3]:
        cache.write_entry(key, bytes(1000))
    (cache.get_directory() / f"{KEYS[0]}.kernel.killed.partial").write_bytes(bytes(1000))
    (cache.get_directory() / "notes.txt").write_bytes(bytes(5000))
    for age, path in enumerate(sorted(cache.get_directory().iterdir())):
        os.utime(path, (age, age))
    cache.read_entry(KEYS[0])
    cache.write_entry(KEYS[3], bytes(1000))
    assert sorted(path.stem for path in cache.get_directory().iterdir()) == [KEYS[0], *KEYS[2:], "notes"]
