"""What a SQL statement would do, judged from its type and its tokens without running it."""

import re
from functools import cache
from itertools import dropwhile, pairwise

import duckdb
from duckdb import Statement, StatementType

from knnsql.store.quoting import Sql

_MANAGING = {"knn_fit", "knn_freeze", "knn_use", "knn_drop"}
WRITING_FUNCTIONS = _MANAGING | {"checkpoint", "force_checkpoint", "nextval", "setval"}
RUNNING_SQL_TEXT = {"query", "json_execute_serialized_sql"}
_INTERNAL = ("knn__", "_external_resource", "_grammar_extension")
_READ_ONLY_TYPES = {"SELECT", "CALL", "PRAGMA", "SET", "VARIABLE_SET", "TRANSACTION", "LOAD", "EXPORT"}
_READ_ONLY_TYPES |= {"ATTACH", "DETACH", "EXECUTE"}
_QUERY_TYPES = {"SELECT", "CALL", "PRAGMA", "EXPLAIN", "EXECUTE"}
_DML_WORDS = {"insert", "update", "delete", "merge"}
_BEGIN = {"begin", "start"}
_TOKEN = re.compile(rb'"(?:[^"]|"")*"|[\w$\x80-\xff]+|.', re.DOTALL)
_QUOTED = re.compile(rb"'(?:[^']|'')*'" rb'|"(?:[^"]|"")*"')
_PARAMETER = re.compile(rb"\?\d*|\$[\w\x80-\xff]+")
# The parser takes these for spaces, as in SQL pasted from a web page. The tokenizer does not.
_SPACES = re.compile("[\u00a0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]")


def words(sql: str) -> list[str]:
    """The tokens in lower case, without comments. A string becomes one quote; a quoted name keeps its quotes."""
    sql = _SPACES.sub(" ", sql)
    encoded = sql.encode()
    found = []
    for start, kind in duckdb.tokenize(sql):
        if kind == duckdb.token_type.string_const:
            found.append("'")
        elif kind != duckdb.token_type.comment and (token := _TOKEN.match(encoded, start)):
            found.append(token[0].decode().lower())
    return list(dropwhile(";".__eq__, found))


def unexplained(found: list[str]) -> list[str]:
    """The words of the statement that an EXPLAIN is about, since EXPLAIN ANALYZE runs it."""
    while found[:1] == ["explain"]:
        found = list(dropwhile({"analyze", "analyse", "verbose"}.__contains__, found[1:]))
        if found[:1] == ["("] and found[1:2] not in (["select"], ["from"], ["with"], ["values"], ["("]):
            found = list(dropwhile(")".__ne__, found))[1:]
    return found


def bare(sql: str) -> Sql:
    """A statement without its closing semicolon and the comments after it, which would break a query built on it."""
    encoded = sql.encode()
    end = len(encoded)
    for start, kind in reversed(duckdb.tokenize(sql)):
        if kind != duckdb.token_type.comment:
            if encoded[start : start + 1] != b";":
                break
            end = start
    return Sql(encoded[:end].decode())


def without_parameters(sql: str) -> Sql:
    """A statement with NULL for each ?, $1 or $name, so that it can be planned."""
    encoded = sql.encode()
    for start, kind in reversed(duckdb.tokenize(sql)):
        if kind == duckdb.token_type.operator and (parameter := _PARAMETER.match(encoded, start)):
            encoded = encoded[:start] + b" NULL " + encoded[parameter.end() :]
    return Sql(encoded.decode())


def quoted(sql: str) -> list[str]:
    """The contents of string literals and quoted names, which include the files that a statement reads."""
    encoded = sql.encode()
    found = (match for start, _ in duckdb.tokenize(sql) if (match := _QUOTED.match(encoded, start)))
    return [match[0][1:-1].replace(match[0][:1] * 2, match[0][:1]).decode() for match in found]


def called(sql: str) -> set[str]:
    """The names that are followed by a parenthesis."""
    found = words(sql)
    return {name.strip('"') for name, following in pairwise(found) if following == "("}


def is_internal(function: str) -> bool:
    """Whether a function reaches into the process that runs it."""
    return any(part in function for part in _INTERNAL) or (function.startswith("python_") and function in _built_in())


@cache
def _built_in() -> set[str]:
    with duckdb.connect() as con:
        return {name for (name,) in con.sql("SELECT function_name FROM duckdb_functions()").fetchall()}


def copies(found: list[str]) -> bool:
    """Whether these words hold a COPY to a file. It may stand in a WITH clause; elsewhere the word is a name."""
    starts = (word for before, word in pairwise(["(", *unexplained(found)]) if before in ("(", ")"))
    return "to" in found and "copy" in starts


def is_plain_query(script: list[Statement]) -> bool:
    """Whether a script is one query that changes nothing."""
    [first, *rest] = script
    is_query = first.type == StatementType.SELECT or is_pivot(first)
    return not rest and is_query and only_reads(first) and not copies(words(first.query))


def manages(statement: Statement) -> bool:
    """Whether this is a CALL of a function that changes models, which leaves no state on their connection."""
    # CHECKPOINT is a CALL too, of one word.
    return statement.type == StatementType.CALL and not _MANAGING.isdisjoint(words(statement.query)[1:2])


def changes_only_models(script: list[Statement]) -> bool:
    """Whether a script calls a function that changes models, as a CALL or in a query, and otherwise only queries."""
    others = [one for one in script if one.type.name not in ("CALL", "SELECT") or not called(one.query) & _MANAGING]
    return len(others) < len(script) and all(is_plain_query([one]) for one in others)


def is_pivot(statement: Statement) -> bool:
    """Whether this is a query with a PIVOT in it, which DuckDB splits into several statements."""
    starts = {"pivot", "pivot_wider", "select", "from", "with", "("}
    found = words(statement.query)
    return statement.type == StatementType.MULTI and found[0] in starts and not _DML_WORDS & set(found)


def only_reads(statement: Statement) -> bool:
    """Whether a read-only database can run this. It can make temporary objects and COPY to a file."""
    found, kind = words(statement.query), statement.type.name
    if called(statement.query) & WRITING_FUNCTIONS or found[0] in ("checkpoint", "force", "import"):
        return False
    if found[0] == "create":
        return found[3 if found[1] == "or" else 1] in ("temp", "temporary")
    if kind == "COPY":
        return _outside_parentheses(found, {"to", "from"}) == "to"
    if kind in ("EXPLAIN", "PREPARE"):
        return not (_DML_WORDS | {"create", "drop", "alter", "copy"}) & set(found)
    if "with" in found and any(map(_begins_a_write, found, found[1:], found[2:], strict=False)):
        return False
    return kind in _READ_ONLY_TYPES or is_pivot(statement)


def controls_transaction(statement: Statement) -> bool:
    """Whether this is BEGIN, COMMIT, ROLLBACK or a synonym, alone or under EXPLAIN ANALYZE."""
    return not {*_BEGIN, "commit", "end", "rollback", "abort"}.isdisjoint(unexplained(words(statement.query))[:1])


def leaves_open(script: list[Statement]) -> bool:
    """Whether a script begins a transaction and never ends it."""
    is_open = False
    for statement in script:
        if not _BEGIN.isdisjoint(unexplained(words(statement.query))[:1]):
            is_open = True
        elif statement.type == StatementType.TRANSACTION:
            is_open = False
    return is_open


def gives_rows(statement: Statement) -> bool:
    """Whether the statement returns a result set, as opposed to a count of changed rows or nothing."""
    found = words(statement.query)
    if statement.type.name in _QUERY_TYPES:
        return found[0] not in ("checkpoint", "force", "import")
    return is_pivot(statement) or _outside_parentheses(found, {"returning"}) is not None


def _begins_a_write(before: str, word: str, after: str) -> bool:
    """A WITH clause may hold a write. These words are not reserved, so they may also be the names of columns."""
    return before in ("(", ")") and word in _DML_WORDS and (after[0].isalpha() or after[0] in "_\"'")


def _outside_parentheses(found: list[str], wanted: set[str]) -> str | None:
    depth = 0
    for word in found:
        depth += (word == "(") - (word == ")")
        if depth == 0 and word in wanted:
            return word
    return None
