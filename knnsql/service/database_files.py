"""Keeps clients away from the database's file and its write-ahead log, on Linux.

DuckDB exempts these paths from `allowed_directories`, so only the operating system can stop `read_blob` on them.
"""

import ctypes
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
lazy import fcntl

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls, the same on every processor
_READ_FILE, _REFER = 1 << 2, 1 << 13  # Without _REFER, no file could be renamed into another folder.
_PR_SET_NO_NEW_PRIVS = 38


def keep_lock(database: Path, write: bool) -> None:
    """Make the database's lock last until the process ends, or raise OSError.

    A process loses its POSIX lock, which is what DuckDB takes, when it closes any descriptor of the file. An open file
    description lock has no such flaw. The two kinds conflict, so DuckDB's first gives up one byte, far past the end.
    """
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    descriptor = os.open(database, os.O_RDWR if write else os.O_RDONLY)
    lock = fcntl.F_WRLCK if write else fcntl.F_RDLCK
    for command, kind in (fcntl.F_SETLK, fcntl.F_UNLCK), (fcntl.F_OFD_SETLK, lock):
        fcntl.fcntl(descriptor, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, 1 << 62, 1, 0))


def deny_reading(database: Path) -> None:
    """Stop this thread and those that it starts from opening the database's files to read them, or raise OSError.

    Landlock can only allow, so this allows whatever now lies beside the database and beside each folder above it.
    DuckDB already has the database open, and opens its log only to write.
    """
    libc = ctypes.CDLL(None, use_errno=True)

    def syscall(*arguments: int | bytes | None) -> int:
        if (result := libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))) < 0:
            raise OSError(f"Landlock is not available: {os.strerror(ctypes.get_errno())}")
        return result

    rights = _READ_FILE | (_REFER if syscall(_CREATE_RULESET, None, 0, 1) >= 2 else 0)
    ruleset = syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    log_files = [path for path in database.parent.iterdir() if path.name.startswith(f"{database.name}.wal")]
    denied = [path.stat() for path in (database, *log_files, *database.parents)]
    for entry in (entry for folder in database.parents for entry in folder.iterdir()):
        with suppress(OSError):
            # A rule holds for an inode, so a link or a bind mount must not stand in for a denied path.
            if not entry.is_symlink() and not any(os.path.samestat(entry.stat(), each) for each in denied):
                descriptor = os.open(entry, os.O_PATH)
                rule = struct.pack("=Qi", rights if entry.is_dir() else _READ_FILE, descriptor)
                libc.syscall(_ADD_RULE, ruleset, 1, rule, 0)
                os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
