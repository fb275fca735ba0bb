"""The processor that kernels are compiled for: the host's, unless Numba's variables name another."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """An LLVM target: its triple, CPU name and comma-separated features such as ``+avx2,-avx512f``."""

    triple: str
    name: str
    features: str

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def width(self) -> int:
        """Lanes in a block of draws. With 128-bit registers (NEON, SSE), a block is a pair of them."""
        return 8 if self.has_feature("avx512f") else 4

    def count_vector_registers(self, width: int) -> int:
        """How many vectors of this many lanes the floating-point registers hold."""
        if self.has_feature("avx512f"):
            registers, lanes = 32, 8
        elif self.triple.startswith("x86"):
            registers, lanes = 16, 4
        else:
            registers, lanes = 32, 2
        return registers * lanes // max(width, lanes)


@functools.cache
def _detect_host_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the name
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def get_processor() -> Processor:
    """Read the target as Numba does: NUMBA_CPU_NAME and NUMBA_CPU_FEATURES each replace the host's."""
    host = _detect_host_processor()
    name = os.environ.get("NUMBA_CPU_NAME") or host.name
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else host.features)
    return Processor(host.triple, name, features)
