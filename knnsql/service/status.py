"""The status and message that a client gets for each error."""

import re

import duckdb

from knnsql.errors import Error, words_of


class StatusError(Error):
    """An error with its kind, such as NOT_FOUND, which each protocol turns into a code of its own."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Refused(StatusError):
    """A request that the server's flags do not allow."""

    def __init__(self, message: str) -> None:
        super().__init__("PERMISSION_DENIED", message)


_CODES: dict[type, str] = {
    duckdb.TransactionException: "ABORTED",
    duckdb.NotImplementedException: "UNIMPLEMENTED",
    duckdb.InternalException: "INTERNAL",
    duckdb.FatalException: "INTERNAL",
    **dict.fromkeys([Error, duckdb.Error, OSError, ValueError], "INVALID_ARGUMENT"),
}
# An error that crosses a UDF or an Arrow stream keeps only its text, and a locked setting has no type of its own.
_FILE_DENIED = re.compile("outside the allowed folders|disabled by configuration|(?:IO Error|Errno).*Permission denied")
_SETTING_DENIED = "the configuration has been locked"
_OUT_OF_MEMORY = "Out of Memory Error"


def status_of(error: Exception, statement: str = "") -> StatusError:
    # A message can quote a value of any length, and clients drop a status whose text is long.
    words = words_of(error, statement).encode(errors="replace")[:1500].decode(errors="ignore").rstrip()
    if isinstance(error, StatusError):
        return StatusError(error.code, words)
    if isinstance(error, duckdb.PermissionException) or _FILE_DENIED.search(words):
        return Refused(f"Clients reach only files under the server's --allow-dir, and never the database's. {words}")
    if _SETTING_DENIED in words:
        return Refused(f"Clients cannot change the server's settings. {words}")
    if words.startswith(_OUT_OF_MEMORY):
        advice = "The query needs more than the server's --memory-limit. Raise that, or give a --spill-dir."
        return StatusError("RESOURCE_EXHAUSTED", f"{advice} {words.splitlines()[0]}")
    return StatusError(next((code for kind, code in _CODES.items() if isinstance(error, kind)), "INTERNAL"), words)
