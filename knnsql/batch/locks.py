"""File locks on a job's output, and the removal of partial files that killed jobs left."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
lazy import fcntl

from knnsql.batch.outputs import Output, is_folder
from knnsql.errors import Error
from knnsql.store.files import objects
from knnsql.store.files.outputs import PARTIAL, partial_stem
from knnsql.store.files.urls import is_url, resolved


@contextmanager
def lock_output(output: str, outputs: list[Output]) -> Iterator[None]:
    """Be the only job that writes to this output, and clear away what killed jobs and workers left beside it."""
    if os.name != "posix" and not is_url(output):
        yield
        return
    with ExitStack() as stack:
        if is_url(output):
            objects.check_bucket(output)  # A bucket has no locks.
        else:
            stack.enter_context(_holding_lock_file(output, real := os.path.realpath(output)))
            stack.enter_context(_holding_folders(output, real))
        _remove_partials(output, outputs)
        try:
            yield
        finally:
            with suppress(Error):  # The next run removes them.
                _remove_partials(output, outputs)


def _busy(path: object) -> Error:
    return Error(f"Another job is writing to {path}. Run this one after it, or write to another path.")


@contextmanager
def _holding_lock_file(output: str, real: str) -> Iterator[None]:
    folder, name = (real, "knnsql") if is_folder(output) else os.path.split(real)
    lock = os.path.join(folder, f"{partial_stem(name)}.lock")
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise Error(f"Cannot write {output}: {error.strerror}.") from error
    with open(descriptor, "rb"):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = os.path.samestat(os.fstat(descriptor), os.stat(lock))
        except BlockingIOError, FileNotFoundError:
            is_locked = False
        if not is_locked:
            raise _busy(output)
        try:
            yield
        finally:
            with suppress(OSError):
                os.remove(lock)


@contextmanager
def _holding_folders(output: str, real: str) -> Iterator[None]:
    """A job has its output folder to itself and shares those above, so out/ and out/day=1/ exclude each other."""
    modes = dict.fromkeys(Path(real).parents, fcntl.LOCK_SH)
    if is_folder(output):
        modes[Path(real)] = fcntl.LOCK_EX
    with ExitStack() as held:
        for folder, mode in modes.items():
            try:
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _busy(folder) from None
            except OSError:
                continue  # Not every folder can be read, and not every file system locks one.
        yield


def _remove_partials(output: str, outputs: list[Output]) -> None:
    paths = [os.path.split(resolved(each.path)) for each in outputs]
    stems = {(folder, partial_stem(name)) for folder, name in paths}
    found: list[str] = []
    if is_url(output):
        found = objects.find(output) if is_folder(output) else list(objects.children(paths[0][0]))
    else:
        for folder in {folder for folder, _ in paths}:
            with suppress(OSError):
                found += (os.path.join(folder, name) for name in os.listdir(folder))
    for path in found:
        folder, name = os.path.split(path)
        if (partial := PARTIAL.fullmatch(name)) and (folder, partial[1]) in stems:
            with suppress(OSError):
                objects.remove(path)
