"""The kernel cache on disk: one checksummed file for each piece of machine code.

Its contents are executed, so the directory is used only if no other user can write to it. Any I/O error
counts as a miss: the cache saves time, but never changes a result.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 64 * 2**20  # several thousand kernels
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Entries, and temporary files of killed writers. No other file in the directory is ever deleted.
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.partial)?")


def get_directory() -> Path:
    """FASTELBO_CACHE_DIR, or else the platform's cache directory for this user."""
    base = os.environ.get("FASTELBO_CACHE_DIR") or platformdirs.user_cache_dir("fastelbo", appauthor=False)
    return Path(base) / "kernels"


def _ensure_private_directory() -> Path:
    path = get_directory()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if os.name == "posix" and (
        status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(f"other users can write to {path}")
    return path


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read_entry(key: str) -> bytes | None:
    """Return what was stored under a SHA-256 hex key, or None if it is absent or damaged."""
    try:
        path = _ensure_private_directory() / f"{key}.kernel"
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return payload


def write_entry(key: str, payload: bytes) -> None:
    """Store an entry atomically, if the directory allows it."""
    with contextlib.suppress(OSError):
        directory = _ensure_private_directory()
        descriptor, partial = tempfile.mkstemp(prefix=f"{key}.kernel.", suffix=".partial", dir=directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_compute_checksum(key, payload) + payload)
            os.replace(partial, directory / f"{key}.kernel")
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond the size bound."""
    entries = []
    for entry in os.scandir(directory):
        if _ENTRY_NAME_PATTERN.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):  # another process is evicting too
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            Path(path).unlink(missing_ok=True)
