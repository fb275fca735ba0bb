"""The container of a saved fit: a zip file of one JSON header and plain NumPy arrays."""

import contextlib
import errno
import io
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

type FilePath = str | os.PathLike[str]

FORMAT, VERSION = "fastelbo fit", 2
_HEADER = "header.json"
# The exceptions that zipfile, json and NumPy raise for corrupt bytes or a malformed header.
_PARSE_ERRORS = (zipfile.BadZipFile, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError)


def write_archive(path: FilePath, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write atomically: to a temporary file in the directory of `path`, which is then renamed."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no directory {target.parent}")
    _check_replaceable(path, target)
    temporary_path = target.with_name(f".fastelbo-{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary_path)
            with zipfile.ZipFile(file, "w") as archive:
                fields = {"format": FORMAT, "version": VERSION, **header, "arrays": list(arrays)}
                archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(fields))
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.filename is not None:  # report `path`, not the temporary file
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):  # on a read-only disk, even a missing file cannot be removed
            temporary_path.unlink()


def _check_replaceable(path: FilePath, target: Path) -> None:
    """Raise unless `target` is absent or a writable regular file, since a rename replaces any file."""
    if target.is_dir() or not os.path.basename(path):
        raise IsADirectoryError(f"cannot save to {os.fspath(path)!r}: it names a directory, not a file")
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(f"cannot save to {path}: it is a pipe or a device, not a file")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only", os.fspath(path))


def read_archive(path: FilePath) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays. The CRC of each member is verified before it is parsed."""
    with Path(path).open("rb") as file:
        with translate_parse_errors(path):
            archive = zipfile.ZipFile(file)
            header = json.loads(_read_member(archive, _HEADER))
            if header["format"] != FORMAT:
                raise ValueError("its header is of another format")
            is_newer = header["version"] > VERSION
        if is_newer:
            raise ValueError(
                f"{path} was saved by a newer fastelbo, in format version {header['version']}, and this one "
                f"reads up to version {VERSION}. Upgrade fastelbo to load it"
            )
        with translate_parse_errors(path):
            members = ((name, io.BytesIO(_read_member(archive, f"{name}.npy"))) for name in header["arrays"])
            return header, {
                name: np.lib.format.read_array(data, allow_pickle=False) for name, data in members
            }


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:  # so memory is bounded by the file's size
        raise ValueError(f"{name} is compressed")
    return archive.read(name)


@contextlib.contextmanager
def translate_parse_errors(path: FilePath) -> Iterator[None]:
    """Convert any exception from parsing the file at `path` into a ValueError."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise ValueError(f"{path} is damaged, or is not a saved fit: {error}") from error
