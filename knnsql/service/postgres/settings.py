"""PostgreSQL's settings, which drivers set and ask for as they connect. None of them reaches DuckDB."""

from knnsql import __version__
from knnsql.service.postgres.errors import unsupported

# Clients choose their catalog queries by this version.
VERSION = "15.0"
# Those that a client is told of as it connects.
REPORTED = {
    "server_version": f"{VERSION} (knnsql {__version__})",
    "server_encoding": "UTF8",
    "client_encoding": "UTF8",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "integer_datetimes": "on",
    "standard_conforming_strings": "on",
}
FIXED = {name.lower(): value for name, value in REPORTED.items()} | {
    "server_version_num": "150000",
    "max_identifier_length": "63",
    "transaction_isolation": "repeatable read",
    "default_transaction_isolation": "repeatable read",
    "search_path": "main",
    "bytea_output": "hex",
}
# Other ways to write a fixed value.
_SPELLINGS = {
    "client_encoding": {"utf-8", "unicode"},
    "datestyle": {"iso", "iso, mdy", "iso, dmy"},
    "search_path": {"public", "$user, public"},
}
# These change no result here, so a client may set them as it likes.
_FREE = {"application_name": "", "extra_float_digits": "1", "client_min_messages": "notice"}
# These would matter in PostgreSQL, but a driver cannot go on without them. Setting one gives a warning.
_IGNORED = {
    "timezone": "Times have their offset, but SQL uses the server's zone. Write AT TIME ZONE for another.",
    "statement_timeout": "The server's --timeout is the limit.",
    "lock_timeout": "No statement waits for a lock.",
    "idle_in_transaction_session_timeout": "The server's --transaction-timeout is the limit.",
}


class Settings:
    """One connection's."""

    def __init__(self, time_zone: str) -> None:
        self._defaults = FIXED | dict.fromkeys(_IGNORED, "0") | {"timezone": time_zone} | _FREE
        self.values = dict(self._defaults)

    def reset(self) -> None:
        self.values = dict(self._defaults)

    def set(self, name: str, value: str | None) -> str | None:
        """Set one of `values`, or with None reset it. Returns a warning if it has no effect."""
        default = self._defaults[name]
        if name in _FREE:
            self.values[name] = default if value is None else value[:100]
        elif value is not None and value.lower() not in {default.lower(), *_SPELLINGS.get(name, ())}:
            if name in _IGNORED:
                return f"Setting {name} has no effect: it stays {default}. {_IGNORED[name]}"
            raise unsupported(f"The setting {name} is always {default!r} on this server. Leave it as it is.")
        return None
