"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def import_optional(module: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"this needs {module}: pip install {module}", name=error.name) from error
