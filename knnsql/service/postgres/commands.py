"""The statements that concern a PostgreSQL session and never reach DuckDB, recognised by their tokens."""

import re
from typing import NamedTuple

import duckdb

from knnsql.service.postgres.errors import SqlError, unsupported
from knnsql.service.postgres.settings import Settings
from knnsql.store import statements
from knnsql.store.quoting import sql

_ALIASES = {"start": "begin", "end": "commit", "abort": "rollback"}
_SESSION_WORDS = {"begin", "commit", "rollback", "deallocate", "discard", "declare", "fetch", "close"}
_QUERY_WORDS = {"select", "from", "with", "(", "values", "table", "call", "describe", "desc", "show", "summarize"}
_QUERY_WORDS |= {"pivot", "pivot_wider", "unpivot", "pivot_longer"}
_SETTING_NAMES = {"time zone": "timezone", "transaction isolation level": "transaction_isolation"}
_SETTING_NAMES |= {"names": "client_encoding", "schema": "search_path"}
_DECLARE = re.compile(
    r'(?is)\s*declare\s+(?:"(?:[^"]|"")*"|\S+)\s+(?:no\s+scroll\s+)?cursor\s+(?:without\s+hold\s+)?for\b'
)
_GUARDED = re.compile(r'SAVEPOINT (\w+);(DEALLOCATE "\w+");RELEASE \1')


class Command(NamedTuple):
    verb: str
    name: str = ""  # of a setting, a cursor or a prepared statement; empty for all of them
    value: str | None = None  # a setting's value, or a cursor's query
    modes: tuple[str, ...] = ()  # of a transaction
    rows: int = 0  # to fetch; 0 for all


def split(text: str) -> list[str]:
    """The statements of a text, which DuckDB's parser could not tell if one of them is not in its dialect."""
    encoded = text.encode()
    tokens = duckdb.tokenize(text) if ";" in text else []
    cuts = [at + 1 for at, kind in tokens if kind != duckdb.token_type.comment and encoded[at : at + 1] == b";"]
    parts = (encoded[start:stop].decode() for start, stop in zip([0, *cuts], [*cuts, None], strict=True))
    return [part for part in parts if statements.words(part)]


def unguarded(text: str) -> str:
    """Without the savepoint that ODBC sets around a DEALLOCATE, whatever its settings. That statement cannot fail."""
    guarded = _GUARDED.fullmatch(text)
    return guarded[2] if guarded else text


def read(text: str, settings: Settings) -> Command | str:
    """One statement as a command, or else as the SQL that DuckDB is to run."""
    first, *rest = [word for word in statements.words(text) if word != ";"] or [""]
    verb = _ALIASES.get(first, first)
    if verb in ("savepoint", "release") or (verb == "rollback" and "to" in rest):
        raise unsupported("DuckDB has no savepoints. Roll back the whole transaction. With ODBC, set Protocol=7.4-1.")
    if verb == "copy" and {"stdin", "stdout"} & set(rest):
        raise unsupported("COPY cannot go through the connection. Use INSERT or SELECT, or a file in an --allow-dir.")
    if verb in ("set", "reset", "show"):
        return _of_setting(verb, rest, text, settings) or text
    if verb not in _SESSION_WORDS:
        return text
    match verb, rest:
        case "begin", modes:
            return Command(verb, modes=tuple(modes))
        case (("commit" | "rollback"), ([] | ["work" | "transaction"])) | ("discard", ["all"]):
            return Command(verb)
        case ("deallocate", ([name] | ["prepare", name])) | ("close", [name]):
            return Command(verb, "" if name == "all" else _name(name, text))
        case "declare", [name, *_] if head := _DECLARE.match(text):
            return Command(verb, _name(name, text), _cursor_query(text[head.end() :]))
        case "fetch", [*how, name] if count := re.fullmatch(
            r"(?:forward ?)?([1-9]\d*|all|next|) ?(?:from|in|)", " ".join(how)
        ):
            rows = int(count[1]) if count[1].isdigit() else int(count[1] != "all")
            return Command(verb, _name(name, text), rows=rows)
    if verb in ("declare", "fetch"):
        raise unsupported("A cursor can only go forward, within its transaction. Leave out its other options.")
    raise SqlError("42601", f"This server does not know this form of {verb.upper()}. Leave out its options.")


def _cursor_query(text: str) -> str:
    """A client asks for a cursor's columns before it runs, and psycopg crashes if rows come that it was not told of."""
    try:
        [statement] = duckdb.extract_statements(text) if _QUERY_WORDS & set(statements.words(text)[:1]) else [None]
    except duckdb.Error:
        return text  # It may be a query of the catalog. If not, the run says what is wrong.
    if statement and statements.is_pivot(statement):
        raise unsupported("A cursor must know its columns. List the PIVOT's values, as in ON x IN ('a', 'b').")
    if not (statement and (statement.type.name == "CALL" or statements.is_plain_query([statement]))):
        raise unsupported("A cursor is for a query that only reads. Run this without one, or without stream_results.")
    return text


def _name(word: str, text: str) -> str:
    return statements.quoted(text)[0] if word.startswith('"') else word


def _of_setting(verb: str, words: list[str], text: str, settings: Settings) -> Command | str | None:
    words = words[words[:1] in (["session"], ["local"]) :]
    if verb == "set" and words[:1] in (["transaction"], ["characteristics"]):
        return Command("set modes", words[0], modes=tuple(words))
    if verb == "reset" and words == ["all"]:
        return Command(verb)
    written = next((name for name in _SETTING_NAMES if name.split() == words[: len(name.split())]), "".join(words[:1]))
    name = _SETTING_NAMES.get(written, written.strip('"'))
    if name not in settings.values:
        return None
    if verb == "show":
        return sql(t"SELECT {settings.values[name]} AS {name:id}")
    quoted = iter(statements.quoted(text)[written.startswith('"') :])
    given = [word for word in words[len(written.split()) :] if word not in ("to", "=", ",")]
    value = ", ".join(next(quoted, "") if word[0] in "'\"" else word for word in given)
    return Command(verb, name, None if verb == "reset" or given == ["default"] else value)
