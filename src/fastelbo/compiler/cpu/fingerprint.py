"""The part of a kernel's cache key that identifies the compiler.

It covers every file of this package, and every module of fastelbo that those import, transitively.
Imports are found in the source text, since importing the modules would load Numba, and parsing them is slow.
"""

import functools
import hashlib
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import llvmlite

_SOURCE_ROOT = Path(__file__).parents[__name__.count(".")]
# The module of `import module` or `from module import names`, and the names, which may be in parentheses.
_IMPORT_PATTERN = re.compile(
    r"^ *(?:lazy )?(?:from|import) (fastelbo[\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE
)


@functools.cache
def compute_compiler_fingerprint() -> str:
    """Hash all that machine code depends on, apart from the kernel's source, width and processor."""
    digest = hashlib.sha256(
        repr((sys.version, importlib.metadata.version("numba"), llvmlite.__version__)).encode()
    )
    for _, source in sorted(read_backend_sources().items()):
        digest.update(source.encode())
    return digest.hexdigest()


def read_backend_sources() -> dict[Path, str]:
    """Return the text of each file in this package, and in its transitive imports within fastelbo."""
    sources: dict[Path, str] = {}
    pending = list(Path(__file__).parent.rglob("*.py"))
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path] = path.read_text(encoding="utf-8")
            pending += _find_imported_files(sources[path])
    return sources


def _find_imported_files(source: str) -> Iterator[Path]:
    """Yield the file that defines each imported name: the submodule of that name, or else the module."""
    for module, names in _IMPORT_PATTERN.findall(source):
        module_file = _find_module_file(module)
        is_package = module_file is not None and module_file.name == "__init__.py"
        for name in re.findall(r"(\w+)(?: as \w+)?", names if is_package else "") or [""]:
            if path := _find_module_file(f"{module}.{name}".rstrip(".")) or module_file:
                yield path


@functools.cache
def _find_module_file(module: str) -> Path | None:
    """Return the Python source of `module`, or None if there is none, as for an extension module."""
    stem = _SOURCE_ROOT.joinpath(*module.split("."))
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)
