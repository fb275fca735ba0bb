"""From kernel source to the address of machine code, through a cache in memory and one on disk.

Loading a cached kernel needs only llvmlite. Numba and `lanes` are imported on a miss.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable

import llvmlite.binding as llvm

from fastelbo.compiler import cache
from fastelbo.compiler.cpu import processor as cpu
from fastelbo.compiler.cpu.fingerprint import compute_compiler_fingerprint
lazy from fastelbo.compiler.cpu.lanes.backend import build_kernel, build_routine

_lock = threading.RLock()
_compilation_count = 0
if hasattr(os, "register_at_fork"):
    # A forked child must not inherit the state of a compilation in progress on another thread.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compile_kernel(source: str, width: int) -> int:
    """Compile ``def kernel(z, gradient, value, work, table)``, with `width` lanes in every float.

    The result is the address of a C function that stays loaded, needs no GIL and returns 1::

        int32_t kernel(const double *z, double *gradient, double *value, double *work, const int64_t *table)

    The five arrays must not overlap, and the first four must start on a 64-byte boundary.
    """
    with _lock:
        return _get_loader(cpu.get_processor()).load_kernel(source, width)


def get_compilation_count() -> int:
    """How many kernels this process has had to compile, having found them in neither cache."""
    return _compilation_count


def create_target_machine(processor: cpu.Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name,
        features=processor.features,
        opt=2,
        # As in Numba: absolute addresses, since the loader may put code and constants far apart.
        reloc="static" if processor.triple.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


class _Loader:
    """Holds all the code loaded for one processor, so that kernels can find the routines they call."""

    def __init__(self, processor: cpu.Processor) -> None:
        self._processor = processor
        self._machine = create_target_machine(processor)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._kernels: dict[tuple[str, int], int] = {}
        self._routines: set[tuple[str, int]] = set()

    def load_kernel(self, source: str, width: int) -> int:
        if (source, width) not in self._kernels:
            key = self._compute_key("kernel", source, width)
            name = f"kernel_{key}"
            entry = self._read_or_build(key, lambda: self._compile_kernel(source, name, width))
            routines, _, code = entry.partition(b"\n")
            for routine in routines.decode().split():
                self._load_routine(routine, width)
            self._load_object(code)
            self._kernels[source, width] = self._engine.get_function_address(name)
        return self._kernels[source, width]

    def _load_routine(self, name: str, width: int) -> None:
        if (name, width) not in self._routines:
            self._load_object(
                self._read_or_build(
                    self._compute_key("routine", name, width), lambda: self._compile_routine(name, width)
                )
            )
            self._routines.add((name, width))

    def _compile_kernel(self, source: str, name: str, width: int) -> bytes:
        """A line that names the routines called, then the object file."""
        global _compilation_count

        module, routines = build_kernel(source, name, width, self._processor, self._machine)
        _compilation_count += 1
        return " ".join(routines).encode() + b"\n" + self._machine.emit_object(module)

    def _compile_routine(self, name: str, width: int) -> bytes:
        return self._machine.emit_object(build_routine(name, width, self._processor, self._machine))

    def _compute_key(self, *identity: object) -> str:
        return hashlib.sha256(
            repr((compute_compiler_fingerprint(), self._processor, identity)).encode()
        ).hexdigest()

    @staticmethod
    def _read_or_build(key: str, build: Callable[[], bytes]) -> bytes:
        entry = cache.read_entry(key)
        if entry is None:
            entry = build()
            cache.write_entry(key, entry)
        return entry

    def _load_object(self, code: bytes) -> None:
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()


_get_loader = functools.cache(_Loader)
