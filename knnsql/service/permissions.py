"""Which statements a client may send.

DuckDB enforces the read-only database, the allowed folders and the locked settings. These rules give clearer messages,
and refuse what DuckDB would allow, such as COPY to a file from a read-only database.
"""

from itertools import dropwhile

from duckdb import Statement, StatementType

from knnsql.errors import Error
from knnsql.service.status import Refused
from knnsql.store import statements

_REFUSED = {"attach", "detach", "connect", "disconnect", "install", "load", "set", "reset", "use", "prepare", "execute"}
_CREATE_MODIFIERS = {"or", "replace", "persistent", "temporary", "temp"}


def needs_write(what: str) -> Refused:
    return Refused(f"This server is read-only, so it refuses {what}. Start it with --write to allow that.")


def check(script: list[Statement], write: bool, in_transaction: bool = False) -> None:
    """Refuse a request, before any of it runs, if one of its statements is not allowed."""
    if not script:
        raise Error("The request holds no SQL statement.")
    for statement in script:
        words = statements.words(statement.query)
        _check_server_state(statement, words)
        if not write:
            _check_read_only(statement, words)
        if in_transaction and statements.controls_transaction(statement):
            raise Error(
                "The driver already has a transaction open. Use its commit and rollback, or turn autocommit on."
            )
    if len(script) > 1 and any(statement.named_parameters for statement in script):
        raise Error("A request with parameters must be a single statement. Send the statements one by one.")
    if statements.leaves_open(script):
        raise Error(
            "Send BEGIN, the statements and COMMIT together as one request, or turn off the driver's autocommit."
        )
    if words[0] == "create" and statements.only_reads(script[-1]):
        raise Error("A temporary object lasts for one request. Send it together with the query that uses it.")


def _check_server_state(statement: Statement, words: list[str]) -> None:
    words = statements.unexplained(words) or words
    is_secret = words[0] == "create" and next(dropwhile(_CREATE_MODIFIERS.__contains__, words[1:]), "") == "secret"
    if words[0] in _REFUSED or statement.type == StatementType.LOAD or is_secret:
        raise Refused(
            f"This server refuses this {words[0].upper()} statement: clients cannot change its settings, extensions "
            "or attached databases, and keep no state between requests. Prepare statements through the driver."
        )
    for name in statements.called(statement.query):
        if statements.is_internal(name):
            raise Refused(f"This server refuses {name}, which reaches into the server itself.")


def _check_read_only(statement: Statement, words: list[str]) -> None:
    if statements.copies(words) or "export" in words and "database" in words:
        raise needs_write("to write a file")
    called = statements.called(statement.query)
    for name in called & statements.WRITING_FUNCTIONS:
        raise needs_write(f"{name}()")
    if not statements.only_reads(statement):
        raise needs_write(f"this {words[0].upper()} statement")
    names = called | ({words[1].strip('"')} if words[0] == "pragma" else set())
    for name in names & statements.RUNNING_SQL_TEXT:
        raise needs_write(f"{name}(), whose text could hold a write")
