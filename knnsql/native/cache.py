"""Machine code in files: those that came with the wheel, and those compiled here.

A damaged or unwritable cache costs a recompile, never an error.
"""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

lazy from platformdirs import user_cache_path

from knnsql.native import targets
from knnsql.native.forms import Form

SHIPPED = Path(__file__).parent / "shipped"
_IMPORT = re.compile(r"from (knnsql[\w.]*) import (\([^)]*\)|.*)")


@functools.cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """A module's text, and the names that it imports, any of which may be a module."""
    path = Path(__file__).parents[2] / f"{module.replace('.', '/')}.py"
    text = path.read_bytes() if path.is_file() else b""
    imports = _IMPORT.findall(text.decode())
    submodules = [f"{package}.{name}" for package, names in imports for name in re.findall(r"\w+", names)]
    return text, [package for package, _ in imports] + submodules


@functools.cache
def _prefix(kernel: str) -> str:
    """A kernel takes in helpers and constants from all that its module imports, so a change to any outdates it."""
    module, function = kernel.split(":")
    seen, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            waiting += _source(name)[1]
    digest = hashlib.sha256(b"".join([module.encode(), *(_source(name)[0] for name in sorted(seen))]))
    return f"{function}_{digest.hexdigest()[:16]}_"


def name_of(form: Form) -> str:
    """Of its file, and of its entry point."""
    return f"knn_{_prefix(form.kernel)}{hashlib.sha256(form.text.encode()).hexdigest()[:16]}"


def _own_folders() -> list[Path]:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    roots = [Path(chosen)] if chosen else [Path(__file__).parent / "__pycache__", user_cache_path("knnsql")]
    return [root / targets.host().folder for root in roots]


@functools.cache
def _folders() -> list[Path]:
    return [*_own_folders(), *(SHIPPED / target.folder for target in targets.runnable())]


@functools.cache
def has_any(kernel: str) -> bool:
    """Whether some form of the kernel was stored when this was first asked."""
    return any(any(folder.glob(f"knn_{_prefix(kernel)}*")) for folder in _folders())


def read(form: Form, own_only: bool = False) -> bytes | None:
    """The best stored code of a form. With `own_only`, only if it is for this very processor."""
    for folder in _own_folders() if own_only else _folders():
        with contextlib.suppress(OSError):
            stored = (folder / name_of(form)).read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
    return None


def write(form: Form, code: bytes) -> bool:
    """Store code in the first folder that takes it, by a rename, so that no other process reads half of it."""
    for folder in _own_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch, "draft")
                draft.write_bytes(hashlib.sha256(code).digest() + code)
                draft.replace(folder / name_of(form))
            return True
    return False
