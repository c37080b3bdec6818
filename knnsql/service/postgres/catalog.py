"""Clients' queries of PostgreSQL's catalog, rewritten for DuckDB.

A query is one of those if it uses a relation, a function or a type of the catalog, and reads nothing else. It is parsed
as PostgreSQL's SQL and written as DuckDB's, with the definitions in catalog.sql that it needs.
"""

import re
from functools import lru_cache
from itertools import pairwise

from sqlglot import exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.tokens import Token, TokenType

from knnsql.service.postgres import catalog_definitions as definitions
from knnsql.service.postgres import parameters, types
from knnsql.service.postgres.catalog_definitions import EMPTY, MACROS, VIEWS
from knnsql.store import statements

# Drivers' queries are a few kilobytes long, and the parser is slow. Nested macros double in length at each level.
_LONGEST, _LONGEST_EXPANDED = 32_000, 500_000
_HINT = re.compile(r"(?i)pg_|reg(?:class|type|namespace)")
_REFERENCES = {"regclass", "regtype", "regnamespace"}
# A user's macro may be named format_type, so only these names mark a query as the catalog's.
_MARKS = {name for name in [*VIEWS, *MACROS] if name.startswith(("pg_", "to_reg")) and "__" not in name}
_CASTS = {"oid": "BIGINT", "name": "TEXT", "char": "TEXT", "regproc": "TEXT"}
# These columns are vectors: their subscripts start at 0, and as text they have spaces between their items.
_VECTORS = {"indkey", "indclass", "indoption"}
_POSTGRES = Postgres()


def rewritten(text: str) -> str:
    """One statement as DuckDB is to run it: the same text, unless it is a query of the catalog."""
    if len(text) > _LONGEST or not _HINT.search(text):
        return text
    words = [word.strip('"') for word in statements.words(text)]
    if words[:1] not in (["select"], ["with"], ["("]) or {"pg_catalog", *_MARKS, *_REFERENCES}.isdisjoint(words):
        return text
    return _translated(text)


@lru_cache(maxsize=128)
def _translated(text: str) -> str:
    try:
        tokens = _POSTGRES.tokenize(text)
        kept = _unqualified(tokens)
        for cast, kind in pairwise(kept):
            if cast.token_type == TokenType.DCOLON and kind.text.lower() == "oid":
                kind.token_type = TokenType.BIGINT  # The parser does not take oid[].
        match _POSTGRES.parser().parse(kept, text):
            case [exp.Query() as query] if _is_of_catalog(normalize_identifiers(query, _POSTGRES), kept != tokens):
                return _Translation().of(query)
    except SqlglotError, RecursionError:
        pass  # DuckDB runs it, or says what is wrong with it.
    return text


def _unqualified(tokens: list[Token]) -> list[Token]:
    """Without `pg_catalog.`, which the parser does not expect before a type or an operator.

    It stays before a pg_ name that is not defined here, since a user's table may have that name too.
    """
    dropped = set()
    for at, (dot, name) in enumerate(pairwise(tokens[1:])):
        schema, word = tokens[at], name.text.lower()
        is_name = schema.token_type in (TokenType.VAR, TokenType.IDENTIFIER) and dot.token_type == TokenType.DOT
        is_catalog = schema.text.lower() == "pg_catalog" and (word in _MARKS or not word.startswith("pg_"))
        if is_name and (is_catalog or (schema.text.lower(), word) == ("information_schema", "_pg_expandarray")):
            dropped |= {at, at + 1}
    return [token for at, token in enumerate(tokens) if at not in dropped]


def _is_of_catalog(query: exp.Query, is_qualified: bool) -> bool:
    own = {cte.alias for cte in query.find_all(exp.CTE)}
    tables = [table for table in query.find_all(exp.Table) if table.db or table.name not in own]
    if own & VIEWS.keys() or query.find(exp.Into, exp.DML) or not all(map(_holds_no_data, tables)):
        return False
    return (
        is_qualified
        or any(not table.db and table.name in _MARKS for table in tables)
        or any(_function_name(call) in _MARKS for call in query.find_all(exp.Func))
        or any(_type_name(cast) in _REFERENCES for cast in query.find_all(exp.Cast))
    )


def _holds_no_data(table: exp.Table) -> bool:
    if table.db:
        return table.db in ("pg_catalog", "information_schema")
    return isinstance(table.this, exp.GenerateSeries) or (_function_name(table.this) or table.name) in _MARKS


class _Translation:
    def __init__(self) -> None:
        self._views: set[str] = set()
        self._expanded = 0  # characters

    def of(self, query: exp.Query) -> str:
        for select in list(query.find_all(exp.Select)):
            _skip_if_empty(select)
        if isinstance(query, exp.Select):
            query.set("expressions", [_as_output(column) for column in query.expressions])
        # Children come first, since a macro takes its arguments as DuckDB's SQL.
        for node in reversed(list(query.dfs())):
            parent, key, index = node.parent, node.arg_key, node.index
            if parent and key and (new := self._node(node)) is not node:
                parent.set(key, new, index)
        views = definitions.needed(self._views).items()
        ctes = [
            exp.CTE(this=exp.Var(this=body), alias=exp.TableAlias(this=exp.to_identifier(name))) for name, body in views
        ]
        if ctes:
            clause = query.args.get("with_") or exp.With()
            clause.set("expressions", ctes + clause.expressions)
            query.set("with_", clause)
        return _written(query)

    def _node(self, node: exp.Expr) -> exp.Expr:
        """What stands for a node in DuckDB."""
        match node:
            case exp.Table() if not node.db and node.name in VIEWS:
                self._views.add(node.name)
            case exp.Cast() if (kind := _type_name(node)) in _REFERENCES:
                oid = self._call(f"to_{kind}", node.this)
                return self._call(f"pg__{kind}_name", oid) if _is_shown(node) else oid
            case exp.Cast() if (kind := _type_name(node)) in _CASTS:
                value = node.this
                if kind == "regproc" and value.is_string:
                    value = exp.Literal.string(value.name.removeprefix("pg_catalog."))
                return exp.Cast(this=value, to=exp.DataType.build(_CASTS[kind]))
            case exp.Cast() if node.to.is_type("array"):
                node.set("this", _as_list(node.this))
            case exp.Func() if (name := _function_name(node)) in MACROS:
                return self._call(name, *node.iter_expressions())
            case exp.Anonymous(name="generate_subscripts", expressions=[items, _]) if _is_vector(items):
                return exp.paren(node - 1)
            case exp.Func() if _function_name(node) == "json_build_object":
                return exp.Anonymous(this="json_object", expressions=node.expressions)
            case exp.Bracket() if _is_vector(node.this):
                return exp.Anonymous(this="list_extract", expressions=[node.this, _subscript(node) + 1])
            case exp.Collate():
                return node.this
            case exp.ByteString():
                return exp.Literal.string(node.name)
            case exp.Operator() if (operator := node.text("operator")).strip("!*") == "~":
                flags = [exp.Literal.string("i")] * operator.endswith("*")
                found = exp.Anonymous(this="regexp_matches", expressions=[node.this, node.expression, *flags])
                return exp.not_(found) if operator.startswith("!") else found
            case exp.Like() | exp.ILike() if not isinstance(node.parent, exp.Escape):
                return exp.Escape(this=node.copy(), expression=exp.Literal.string("\\"))
            case exp.EQ(expression=exp.Any(this=items)) if not isinstance(items, exp.Query):
                # DuckDB would make a subquery of this, which an outer join cannot have.
                return exp.Anonymous(this="list_contains", expressions=[_as_list(items.unnest()), node.this])
            case exp.NEQ(expression=exp.All(this=items) | exp.Anonymous(this="ALL", expressions=[items])):
                node.set("expression", exp.All(this=exp.paren(_as_list(items.unnest()))))
            case exp.TableAlias(parent=exp.Unnest() | exp.Table(this=exp.GenerateSeries())) if not node.columns:
                node.set("columns", [node.this.copy()])
        return node

    def _call(self, name: str, *arguments: exp.Expr) -> exp.Expr:
        self._views |= definitions.read_by(MACROS[name][1])
        body = definitions.call(name, [_written(argument) for argument in arguments])
        self._expanded += len(body)
        if self._expanded > _LONGEST_EXPANDED:
            raise SqlglotError("The query's macros are too long.")
        return exp.Var(this=body)


def _written(node: exp.Expr) -> str:
    return node.sql("duckdb", comments=False, unsupported_level=ErrorLevel.IGNORE)


def _function_name(node: exp.Expr) -> str:
    if isinstance(node, exp.Anonymous):
        return node.name.lower()
    if isinstance(node, exp.CurrentVersion):
        return "version"
    return node.sql_name().lower() if isinstance(node, exp.Func) else ""


def _type_name(cast: exp.Cast) -> str:
    return cast.to.sql("postgres").strip('"').lower()


def _is_shown(cast: exp.Cast) -> bool:
    """Whether a regclass or its like is read as a name. Anywhere else it is compared, as an oid."""
    parent = cast.parent
    if isinstance(parent, exp.Cast):
        return parent.to.is_type(*exp.DataType.TEXT_TYPES)
    return isinstance(parent, exp.Alias) and cast.parent_select is cast.root()


def _is_vector(node: exp.Expr) -> bool:
    return isinstance(node, exp.Column) and node.name in _VECTORS


def _subscript(bracket: exp.Bracket) -> exp.Expr:
    """As the client wrote it. The parser may have taken 1 from it."""
    written = _written(exp.Bracket(this=exp.Var(this=""), expressions=bracket.expressions))
    return exp.paren(exp.Var(this=written[1:-1]))


def _as_list(node: exp.Expr) -> exp.Expr:
    """A constant such as '{r,v}' as a list."""
    if node.is_string and node.name.startswith("{"):
        return exp.convert(parameters.decoded(node.name.encode(), types.TEXT.array_oid, is_binary=False))
    return node


def _name_of(column: exp.Expr) -> str:
    """The name that PostgreSQL gives a column of a result."""
    if isinstance(column, exp.Alias | exp.Column):
        return column.alias_or_name
    return _name_of(column.this) if isinstance(column, exp.Cast) else _function_name(column) or "?column?"


def _as_output(column: exp.Expr) -> exp.Expr:
    if column.is_star:
        return column
    value = column.unalias()
    if _is_vector(value):
        value = exp.Anonymous(this="array_to_string", expressions=[value, exp.Literal.string(" ")])
    return exp.Alias(this=value, alias=exp.to_identifier(_name_of(column), quoted=True))


def _skip_if_empty(select: exp.Select) -> None:
    """A query of a relation without rows has none, whatever functions and columns of PostgreSQL's it names."""
    joins, source = select.args.get("joins") or [], select.args.get("from_")
    inner = [clause.this for clause in [source, *(join for join in joins if not join.side)] if clause]
    is_empty = any(isinstance(table, exp.Table) and not table.db and table.name in EMPTY for table in inner)
    aggregates = any(call.parent_select is select for call in select.find_all(exp.AggFunc))
    if is_empty and not (aggregates or select.is_star or any(join.side in ("RIGHT", "FULL") for join in joins)):
        columns = [exp.alias_(exp.null(), _name_of(column), quoted=True) for column in select.expressions]
        for key in select.args.keys() - {"with_"}:
            select.set(key, None)
        select.set("expressions", columns)
        select.set("where", exp.Where(this=exp.false()))
