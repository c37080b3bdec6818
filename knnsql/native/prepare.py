"""Compiles the common forms beforehand: for this processor, or for a wheel.

common.jsonl lists them. It is written by tests/native/common_jobs.py, from what those jobs ask for.
"""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from knnsql.errors import Error
from knnsql.native import cache, kernel, targets
from knnsql.native.forms import Form

COMMON = Path(__file__).with_name("common.jsonl")
# Only these modules' kernels gain from wider vectors.
VECTORISED = ("knnsql.search.tree", "knnsql.search.tiles", "knnsql.search.sweep", "knnsql.model.fused_kernel")


def common_forms() -> list[Form]:
    return [Form(*json.loads(line)) for line in COMMON.read_text().splitlines()]


def for_this_processor() -> int:
    """Store the common forms that are not stored yet, on all cores. Returns how many those were."""
    forms = [form for form in common_forms() if not cache.read(form, own_only=True)]
    cores = min(os.process_cpu_count() or 1, 8)
    _in_processes([(forms[first::cores], {}) for first in range(min(cores, len(forms)))])
    return len(forms)


def for_a_wheel(folder: Path) -> None:
    """Fill a folder with code for the portable targets, which this processor need not be able to run."""
    *wider, plainest = targets.portable()
    vectorised = [form for form in common_forms() if form.kernel.startswith(VECTORISED)]
    others = [form for form in common_forms() if form not in vectorised]
    jobs = [*((vectorised, target) for target in (*wider, plainest)), (others, plainest)]
    place = {"NUMBA_CACHE_DIR": str(folder)}
    _in_processes([(forms, place | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": has}) for forms, (cpu, has) in jobs])


def _in_processes(jobs: list[tuple[list[Form], dict[str, str]]]) -> None:
    """numba compiles on one thread, and for one target. So each job gets a process, with these variables."""

    def run(forms: list[Form], variables: dict[str, str]) -> None:
        root, lines = Path(__file__).parents[2], "\n".join(form.text for form in forms)
        command, environment = [sys.executable, "-m", __name__], os.environ | variables
        done = subprocess.run(command, input=lines, text=True, cwd=root, env=environment, stderr=subprocess.PIPE)
        if done.returncode:
            raise Error(f"Compiling failed: {done.stderr.strip().rpartition('\n')[2]}")

    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        list(pool.map(lambda job: run(*job), jobs))


def _store(form: Form) -> None:
    import_module(form.kernel.partition(":")[0])
    if not cache.write(form, kernel.code_of(form)):
        sys.exit("no folder for the cache can be written. Set NUMBA_CACHE_DIR to one that can.")


if __name__ == "__main__":
    gc.disable()  # It would take a tenth of the time, and this process ends soon.
    for line in sys.stdin:
        _store(Form(*json.loads(line)))
