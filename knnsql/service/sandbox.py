"""Locking DuckDB down for clients, and what they are told when it refuses or fails."""

import os

import duckdb
from duckdb import DuckDBPyConnection
from pyarrow import flight

from knnsql.errors import Error, words_of
from knnsql.service.access import Settings
from knnsql.service.rules import Refused
from knnsql.store.quoting import literal


def lock_down(con: DuckDBPyConnection, settings: Settings) -> None:
    if settings.memory_limit:
        try:
            con.execute(f"SET GLOBAL memory_limit = {literal(settings.memory_limit)}")
        except duckdb.Error as error:
            raise Error(f"--memory-limit is {settings.memory_limit!r}, but it must be a size such as 4GB.") from error
    folders = [os.path.abspath(folder) for folder in settings.allow_dirs]
    con.execute(f"SET GLOBAL allowed_directories = {literal(folders)}")
    needs_no_file = not settings.write and not folders
    if needs_no_file:
        con.execute("SET GLOBAL temp_directory = ''")
    for setting in (
        "autoinstall_known_extensions",
        "autoload_known_extensions",
        "python_enable_replacements",
        "enable_external_access",
    ):
        con.execute(f"SET GLOBAL {setting} = false")
    # DuckDB lets its readers open the database's own files, deleted rows and all. Only this setting stops that, and
    # it also stops the write-ahead log and the allowed folders.
    if needs_no_file:
        con.execute("SET GLOBAL disabled_filesystems = 'LocalFileSystem'")
    con.execute("SET GLOBAL lock_configuration = true")


def for_client(error: Exception) -> flight.FlightError:
    """An error as a client should get it: any other kind would reach it with a traceback.

    Flight appends ". Detail: ..." to the text, so none of the service's errors ends in a full stop of its own.
    """
    if isinstance(error, flight.FlightError):
        return error
    # gRPC drops a status whose text is long.
    words = words_of(error).encode(errors="replace")[:1500].decode(errors="ignore").rstrip(". \n")
    if isinstance(error, Refused) or "outside the allowed folders" in words:
        return flight.FlightUnauthorizedError(words)
    if isinstance(error, duckdb.PermissionException) or "disabled by configuration" in words:
        return flight.FlightUnauthorizedError(f"Clients reach only files under the server's --allow-dir. {words}")
    if "the configuration has been locked" in words:
        return flight.FlightUnauthorizedError(f"Clients cannot change the server's settings. {words}")
    if isinstance(error, duckdb.OutOfMemoryException):
        cause = words.partition("\n")[0].rstrip(". ")
        return flight.FlightServerError(f"The query needs more than the server's --memory-limit. {cause}")
    return flight.FlightServerError(words)
