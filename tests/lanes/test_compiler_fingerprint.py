"""The kernel cache's key covers every file that affects machine code."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scipy import special

import fastelbo
from fastelbo.compiler.cpu.fingerprint import read_backend_sources

PACKAGE_DIRECTORY = Path(fastelbo.__file__).parent
DOUBLING_PATCH = """
original = compute_asymptotic_coefficients
compute_asymptotic_coefficients = lambda order: 2 * original(order)
"""
BESSEL_SCRIPT = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
import numpy as np
from lane_harness import evaluate_function
print(evaluate_function("i0e", 4, np.array([100.0]))[0])
"""


def iterate_imported_modules(path):
    """Resolve a file's imports with Python's parser and import system, independently of the fingerprint."""
    package = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            is_package = module.startswith("fastelbo") and hasattr(
                importlib.import_module(module), "__path__"
            )
            for name in (f"{module}.{alias.name}" for alias in node.names):
                yield name if is_package and importlib.util.find_spec(name) else module


def test_the_hashed_files_are_closed_under_imports():
    hashed_files = set(read_backend_sources())
    assert set((PACKAGE_DIRECTORY / "compiler" / "cpu").rglob("*.py")) < hashed_files
    for path in hashed_files:
        for module in iterate_imported_modules(path):
            if module.startswith("fastelbo"):
                assert Path(importlib.util.find_spec(module).origin) in hashed_files, (path, module)


def test_editing_a_module_outside_the_compiler_invalidates_the_cache(tmp_path):
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "fastelbo")
    # An editable install keeps the extension modules outside the source tree.
    extension_directory = Path(fastelbo._native.elbo.__file__).parent
    shutil.copytree(extension_directory, package_copy / "_native", dirs_exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "FASTELBO_CACHE_DIR": str(tmp_path / "cache")}

    def evaluate_bessel():
        command = [sys.executable, "-c", BESSEL_SCRIPT]
        return float(
            subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, timeout=120)
        )

    assert evaluate_bessel() == pytest.approx(special.i0e(100))
    with (package_copy / "graph" / "ops" / "special_bessel.py").open("a") as file:
        file.write(DOUBLING_PATCH)
    assert evaluate_bessel() == pytest.approx(2 * special.i0e(100))
