"""The checks on a script of SQL statements that are made before any of them runs."""

from collections.abc import Iterable

import duckdb

from knnsql.errors import Error
from knnsql.store import statements
lazy from knnsql.store.files.outputs import extension_of
lazy from knnsql.store.files.overwrite_guard import paths_in, protect_inputs


def parse(sql: str) -> list[duckdb.Statement]:
    script = duckdb.extract_statements(sql)
    if not script:
        raise Error("The SQL holds no statement.")
    return script


def check_output(script: list[duckdb.Statement], output: str, inputs: Iterable[str]) -> None:
    """Refuse an output that would get no rows, has no known format, or would replace a file that is read."""
    if not any(map(statements.gives_rows, script)):
        raise Error(f"No statement gives rows to write to {output}. End with a SELECT, or leave out -o.")
    extension_of(output)
    protect_inputs([output], [*inputs, *(path for statement in script for path in paths_in(statement.query))])


def needs_write_access(script: list[duckdb.Statement]) -> bool:
    """Whether the script changes anything. One that would leave its changes uncommitted is refused."""
    writes = not all(map(statements.only_reads, script))
    if writes and statements.leaves_open(script):
        raise Error("The SQL has a BEGIN with no COMMIT, so its changes would be lost. End it with COMMIT or ROLLBACK.")
    return writes


def ends_in_local_change(script: list[duckdb.Statement]) -> bool:
    """Whether the script's purpose seems to be a change to the database that it runs in."""
    attaches = any(statement.type == duckdb.StatementType.ATTACH for statement in script)
    return not (attaches or statements.only_reads(script[-1]))
