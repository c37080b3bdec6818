"""The processors that kernels are compiled for."""

import functools
import hashlib
import os
from typing import Any, NamedTuple

lazy import llvmlite.binding as llvm


class Target(NamedTuple):
    cpu: str
    features: str  # as LLVM lists them, such as "+avx2,-avx512f"

    @property
    def enabled(self) -> set[str]:
        return {name[1:] for name in self.features.split(",") if name.startswith("+")}

    @property
    def folder(self) -> str:
        """Code also depends on the system, and on the size of an object's header, which free threading changes."""
        system = llvm.get_process_triple().rstrip("0123456789.")  # without the version of macOS
        digest = hashlib.sha256(repr((*self, system, object.__basicsize__)).encode())
        return f"{self.cpu}-{digest.hexdigest()[:12]}"

    def machine(self) -> Any:
        """With the settings that numba uses for code that is linked into a running process."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        system = llvm.Target.from_triple(llvm.get_process_triple())
        reloc = {"x86": "static", "ppc": "pic"}.get(system.name[:3], "default")
        return system.create_target_machine(self.cpu, self.features, opt=3, reloc=reloc, jit=True)


# Every feature that each level implies is listed, as a processor must show them all to run its code.
_V3 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3,+xsave"
AVX2 = Target("x86-64-v3", _V3)
AVX512 = Target("x86-64-v4", f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl,+avx512vnni")
BASELINE = Target("generic", "")


def portable() -> list[Target]:
    """What a wheel is compiled for on this system, the best first. Every 64-bit Arm has NEON."""
    return [AVX512, AVX2] if llvm.get_process_triple().startswith("x86_64") else [BASELINE]


@functools.cache
def host() -> Target:
    """This processor, unless numba's variables NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another."""
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        return Target(cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot read the features on every system.
        return BASELINE


def runnable() -> list[Target]:
    """The targets whose code this processor can run, the best first."""
    return [host(), *(target for target in portable() if target.enabled <= host().enabled)]
