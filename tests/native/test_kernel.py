"""Kernels are compiled, stored and linked, and give what the interpreter does."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from knnsql.native import prepare, targets
from knnsql.native.kernel import Kernel

ONE_KERNEL = """
import sys, numpy as np
from knnsql.neighbors.encoding import _count_unusual
print(_count_unusual.native(np.array([1.0, np.nan, np.inf])), "numba" in sys.modules)
"""


class Scaled(NamedTuple):
    values: np.ndarray
    factor: float
    is_negated: bool


@Kernel
def _total(scaled, first):
    total = 0.0
    for i in range(first, len(scaled.values)):
        total += scaled.values[i] * scaled.factor
    return int(-total if scaled.is_negated else total)


def python(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_each_type_of_argument_gets_its_own_code():
    values = np.arange(10)
    for array in (values, values.astype(np.float32), values.astype(np.uint8), values[::2], values[::-1], values[:0]):
        for factor, is_negated, first in ((2.5, False, 0), (3, np.True_, np.int32(2))):
            expected = int(sum(array[first:].tolist()) * factor) * (-1 if is_negated else 1)
            assert _total.native(Scaled(array, factor, is_negated), first) == expected


@pytest.mark.parametrize("values", [[1, 2], np.arange(3, dtype=np.dtype("i8").newbyteorder()), None])
def test_what_is_no_native_array_is_refused(values):
    assert _total.native(Scaled(np.arange(3), 1.0, False), 0) == 3
    with pytest.raises(TypeError, match="A kernel takes arrays"):
        _total.native(Scaled(values, 1.0, False), 0)


def test_an_integer_past_64_bits_is_refused():
    with pytest.raises(OverflowError):
        _total.native(Scaled(np.arange(3), 1.0, False), 2**70)


def test_a_processor_runs_only_code_whose_every_feature_it_has(monkeypatch):
    monkeypatch.setattr(targets, "portable", lambda: [targets.AVX512, targets.AVX2])
    for target, lacking, expected in (
        (targets.AVX512, "+none", [targets.AVX512, targets.AVX2]),
        (targets.AVX512, "+avx512vnni", [targets.AVX2]),
        (targets.AVX2, "+bmi2", []),
    ):
        host = targets.Target("other", target.features.replace(lacking, f"-{lacking[1:]}"))
        monkeypatch.setattr(targets, "host", lambda host=host: host)
        assert targets.runnable() == [host, *expected]


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_a_recompile(tmp_path):
    assert [python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)] == ["2 True", "2 False"]
    [path] = [path for path in tmp_path.rglob("*") if path.is_file()]
    whole = path.read_bytes()
    for damaged in (b"", whole[:500] + b"\xff" * 100 + whole[600:]):
        path.write_bytes(damaged)
        assert python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path) == "2 True"
    assert python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path) == "2 False"
    assert python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=path / "folder") == "2 True"  # No folder can be made in a file.


@pytest.mark.slow
def test_the_common_forms_are_those_that_the_common_jobs_need():
    listing = "__file__ = 'no progress bars'; import common_jobs; print(*common_jobs.needed_forms(), sep='\\n')"
    needed = python("-c", listing, PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), *sys.path]))
    assert needed == prepare.COMMON.read_text().strip(), "Run tests/native/common_jobs.py."
