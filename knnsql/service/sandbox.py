"""Restricts DuckDB to what clients may do, for as long as the database is open."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.service import database_files
from knnsql.service.config import ServerConfig
from knnsql.service.log import log
from knnsql.store.files.urls import IN_SQL
from knnsql.store.quoting import sql
lazy from knnsql.store.files.mount import mount


def lock_down(con: DuckDBPyConnection, config: ServerConfig) -> None:
    """Call this on the thread that will start the server's threads, which inherit its restrictions."""
    if config.memory_limit:
        try:
            con.execute(sql(t"SET GLOBAL memory_limit = {config.memory_limit}"))
        except duckdb.Error as error:
            raise Error(f"--memory-limit is {config.memory_limit!r}, but it must be a size such as 4GB.") from error
    allowed = [os.path.abspath(folder) for flag, folder in config.folders if flag == "--allow-dir"]
    # Clients can load no extension, so DuckDB's own readers get their URLs through knnsql too.
    for prefix in (IN_SQL, "") if config.urls else ():
        mount(con, prefix)
        allowed += [prefix + url for url in config.urls]
    settings: dict[str, object] = {
        "allowed_directories": allowed,
        # DuckDB lets every query read the folder that it spills to, so by default there is none.
        "temp_directory": os.path.abspath(config.spill_dir) if config.spill_dir else "",
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_access": False,
    }
    [(path,)] = con.execute("SELECT path FROM duckdb_databases() WHERE database_name = current_database()").fetchall()
    if not config.write and not config.folders:
        settings["disabled_filesystems"] = "LocalFileSystem"  # This would also stop the write-ahead log.
    elif path:
        _protect(con, Path(path).resolve(), config)
    for name, value in (settings | {"lock_configuration": True}).items():
        con.execute(sql(t"SET GLOBAL {name:id} = {value}"))


def _protect(con: DuckDBPyConnection, database: Path, config: ServerConfig) -> None:
    """Keep clients from reading the database's files or breaking its lock, or else start only if they are trusted."""
    # The system's temporary folder may be above the database, and then new files in it could not be read.
    tempfile.tempdir = tempfile.mkdtemp(prefix="knnsql-serve-")
    atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)
    # Landlock binds only new threads, so DuckDB's are stopped here and started again below.
    con.execute("SET GLOBAL threads = 1; SET GLOBAL async_threads = 0")
    risk = "read the database's file and its log, with any deleted rows in them"
    lock_risk = ", and doing so releases its lock"
    try:
        database_files.keep_lock(database, config.write)
        lock_risk = ""
        database_files.deny_reading(database)
    except OSError as error:
        problem = f"On this system clients can {risk}{lock_risk} ({error})."
        if not config.trust_clients:
            raise Error(
                f"{problem} Serve without --write, --allow-dir and --spill-dir, or add --trust-clients if every "
                "client may have the file."
            ) from error
        log.warning("%s", problem)
    else:
        for flag, folder in config.folders:
            if database.is_relative_to(Path(folder).resolve()):
                log.warning(
                    "%s %s holds the database, so files that are added beside it or beside a folder above it cannot "
                    "be read until the next start. Keep the database outside that folder.",
                    flag,
                    folder,
                )
    con.execute("RESET GLOBAL threads; RESET GLOBAL async_threads")
