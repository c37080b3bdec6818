"""The shell's prompt: statements over several lines, with history, highlighting and completion."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import duckdb
from duckdb import DuckDBPyConnection
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from pygments.lexers.sql import PostgresLexer

from knnsql.store import statements
from knnsql.store.quoting import identifier

LEAVING = (".quit", ".exit", "quit", "exit", "\\q")
ASKING = ("help", "?", "\\?")

_NAMES = """
SELECT DISTINCT function_name, 'function', NULL FROM duckdb_functions() WHERE regexp_matches(function_name, '^knn_[^_]')
UNION ALL SELECT table_name, 'table', NULL FROM information_schema.tables
UNION ALL SELECT column_name, 'column', table_name FROM information_schema.columns
UNION ALL SELECT upper(keyword_name), 'keyword', NULL FROM duckdb_keywords() WHERE keyword_category = 'reserved'
"""


def entries(con: DuckDBPyConnection) -> Iterator[str]:
    """What the user enters, with Ctrl-D as .quit."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_complete(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.newline(copy_margin=False)

    session: PromptSession[str] = PromptSession(
        "knnsql> ",
        prompt_continuation="   ...> ",
        multiline=True,
        key_bindings=keys,
        history=_history(),
        lexer=PygmentsLexer(PostgresLexer),
        complete_while_typing=False,
    )
    while True:
        try:
            entry = session.prompt(completer=Names(con)).strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            entry = ".quit"
        if entry:
            yield entry


def is_complete(text: str) -> bool:
    """Whether Enter should run the text: a semicolon inside quotes or a comment ends nothing."""
    entry = text.strip()
    if not entry or entry.startswith(".") or entry.lower() in (*LEAVING, *ASKING):
        return True
    return statements.words(entry)[-1:] == [";"]


def _history() -> History:
    path = os.environ.get("KNNSQL_HISTORY") or os.path.expanduser("~/.knnsql_history")
    try:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


class Names(Completer):
    """Completes knn functions, tables, columns and keywords, as they stand when Tab is first pressed."""

    def __init__(self, con: DuckDBPyConnection) -> None:
        self._con = con
        self._names: list[tuple[str, str, str | None]] = []

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        typed = re.split(r"[^\w]", before)[-1] if before.count('"') % 2 == 0 else before[before.rindex('"') :]
        start = typed.lstrip('"').lower()
        with suppress(duckdb.Error):  # A transaction that has failed answers nothing until it is rolled back.
            self._names = self._names or self._con.execute(_NAMES).fetchall()
        reserved = {name for name, kind, _ in self._names if kind == "keyword"}
        text = document.text.lower()
        # The columns of tables that the statement names come first.
        matching = [entry for entry in self._names if entry[0].lower().startswith(start)]
        matching.sort(key=lambda entry: (entry[1] == "keyword", (entry[2] or "").lower() not in text, entry[0]))
        for name, kind in dict.fromkeys(entry[:2] for entry in matching):
            is_plain = re.fullmatch(r"[^\W\d]\w*", name) and name.upper() not in reserved
            written = name if is_plain or kind == "keyword" else identifier(name)
            yield Completion(written, -len(typed), display=name, display_meta=kind)
