"""Reads a model's examples from their table, and tells by a fingerprint whether they have changed."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, unknown
from knnsql.model.arrays import view
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.model.names import find
from knnsql.search.space import Metric
from knnsql.search.workers import Workers
from knnsql.store.quoting import identifier, literal
from knnsql.store.sources import column_types, is_base_table

WHOLE_NUMBERS = {sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")}
NUMBERS = WHOLE_NUMBERS | {"float", "double", "decimal"}

# At the peak of loading, a value is in Arrow, in the matrix and twice in a filter; a row has a label and bookkeeping.
BYTES_A_VALUE, BYTES_A_ROW = 24, 40
ROW_GROUP = 122_880
# Past this many features, hashing takes long enough to be worth a thread of its own.
WIDE = 64
_NUMBER, _HASH = identifier("knn number"), identifier("knn hash")


@contextlib.contextmanager
def transaction(con: DuckDBPyConnection) -> Iterator[None]:
    try:
        con.execute("BEGIN")
        yield
        con.execute("COMMIT")
    except BaseException:
        _roll_back(con)
        raise


def _roll_back(con: DuckDBPyConnection) -> None:
    """Even under a stream of interrupts, or the cursor would stay in an aborted transaction for good."""
    while True:
        with contextlib.suppress(duckdb.InterruptException):
            with contextlib.suppress(duckdb.TransactionException):  # there was none
                con.execute("ROLLBACK")
            return


def _numbered(source: str) -> str:
    return f"(SELECT row_number() OVER () AS {_NUMBER}, * FROM {source})"


def _hashable(name: str, kind: Any) -> str:
    """DuckDB's hash follows collations, and confuses some intervals and 128-bit numbers, so those go as bytes."""
    while kind.id in ("list", "array"):
        kind = dict(kind.children)["child"]
    small_decimal = kind.id == "decimal" and dict(kind.children)["precision"] <= 18
    plain = kind.id in (NUMBERS - {"hugeint", "uhugeint", "decimal"}) | {"boolean", "enum", "date"}
    exact = plain or small_decimal or kind.id.startswith("timestamp")
    return identifier(name) if exact else f"encode({identifier(name)}::VARCHAR)"


def _checksum(row_hash: str, rows: str) -> str:
    """SQL for the sum of the rows' hashes, modulo 2^64, as text."""
    return f"SELECT (coalesce(sum({row_hash}), 0) % {1 << 64})::VARCHAR FROM {rows}"


def checksum_query(source: str, is_view: bool, kinds: Mapping[str, DuckDBPyType]) -> str:
    """A checksum that differs between a transaction that has changed the source and one that has not."""
    if is_view:  # it may give its rows in another order each time
        return _checksum("hash(*COLUMNS(*))", source)
    lists = [name for name, kind in kinds.items() if kind.id in ("list", "array")]
    if lists and len(lists) < len(kinds) and not find("rowid", kinds):
        # Lists are slow to hash, and DuckDB changes one only by giving its row a new rowid.
        return _checksum(f"hash(rowid, *COLUMNS(lambda name: name NOT IN {literal(lists)}))", source)
    return _checksum("hash(*COLUMNS(*))", _numbered(source))


@functools.cache
def _machine_memory() -> float:
    """What DuckDB allows itself by default: most of the machine's, or of the container's."""
    with duckdb.connect() as con:
        text = con.execute("SELECT current_setting('memory_limit')").fetchall()[0][0]
    size, unit = re.findall(r"([\d.]+) (.)", text)[0]
    return float(size) * 1024 ** "bKMGTP".index(unit)


def _memory() -> float:
    try:
        import resource
    except ImportError:  # Windows
        return _machine_memory()
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([_machine_memory(), *(limit for limit in limits if limit > 0)])


def check_size(con: DuckDBPyConnection, source: str, width: int) -> None:
    """Refuse examples that would not fit in memory, without reading them all."""
    row_bytes = width * BYTES_A_VALUE + BYTES_A_ROW

    def has_more_than(size: float) -> bool:
        most = min(int(size // row_bytes), 2**31 - 64)
        return bool(
            con.execute(f"SELECT count(*) > {most} FROM (SELECT 1 FROM {source} LIMIT {most + 1})").fetchall()[0][0]
        )

    if has_more_than(2**28) and has_more_than(memory := _memory()):
        raise Error(
            f"The examples would not fit in memory: there are more than {int(memory // row_bytes):,} rows of "
            f"{width:,} features, which is all that {memory / 2**30:.1f} GiB can index. "
            "Fit on a view with fewer rows or features."
        )


class Loader:
    """One model's columns in its table as it is now."""

    def __init__(self, con: DuckDBPyConnection, definition: Definition) -> None:
        self.con, self.definition = con, definition
        self.source = identifier(*definition.table)
        try:
            present = column_types(con, f"FROM {self.source}")
        except (duckdb.CatalogException, duckdb.BinderException, duckdb.IOException) as error:
            raise Error(
                f"Model {definition.name!r} cannot read its examples from {definition.table.name!r}: "
                f"{str(error).splitlines()[0]} Restore it, or fit the model again with replace := true."
            ) from None
        self.found: dict[str, str] = {}  # the table's spelling of each column
        for name in definition.columns:
            found = name if name in present else find(name, present)
            if found is None:
                gone = unknown("column", name, present, repr(definition.table.name))
                raise Error(
                    f"{gone} Model {definition.name!r} needs it: restore it, or fit again with replace := true."
                )
            self.found[name] = found
        self.kinds: Mapping[str, DuckDBPyType] = {name: present[found] for name, found in self.found.items()}
        self.types = {name: str(kind) for name, kind in self.kinds.items()}
        used = set(self.found.values())
        hashed = [_hashable(name, kind) for name, kind in present.items() if name in used]
        self.row_hash = f"hash({_NUMBER}, {', '.join(hashed)})"
        self.width, self.hides_rowid = sum(feature.width for feature in definition.features), find("rowid", present)
        self.checksum: str | None = None  # of what was loaded

    def _fingerprint(self, checksum: str) -> str:
        return f"{int(checksum):016x}{hashlib.sha256(repr(self.types).encode()).hexdigest()[:16]}"

    def fingerprint(self, rows: int, threads: int) -> str:
        """`rows` is a guess at the table's size."""
        query, parts = _checksum(self.row_hash, _numbered(self.source)), min(threads, rows * self.width // 2_000_000)
        # DuckDB scans a row group on one thread, so a short, wide table is hashed in parts.
        if parts > 1 and rows < ROW_GROUP * threads and self.width > WIDE and self._rowids_count_up():
            cuts = [*(rows * part // parts for part in range(parts)), 1 << 62]
            sums = " UNION ALL ".join(
                f"SELECT sum({self.row_hash}) AS part FROM (SELECT rowid + 1 AS {_NUMBER}, * FROM {self.source} "
                f"WHERE rowid >= {low} AND rowid < {high})"
                for low, high in itertools.pairwise(cuts)
            )
            query = _checksum("part", f"({sums})")
        return self._fingerprint(self.con.execute(query).fetchall()[0][0])

    def _rowids_count_up(self) -> bool:
        if self.hides_rowid or not is_base_table(self.con, self.definition.table):
            return False
        return bool(self.con.execute(f"SELECT max(rowid) + 1 = count(*) FROM {self.source}").fetchall()[0][0])

    def _selected(self, name: str) -> str:
        """Labels and ids of the rarer types travel as text, which DuckDB casts back."""
        plain = name in self.definition.feature_names or self.kinds[name].id in NUMBERS | {"varchar", "boolean", "enum"}
        # Arrow has no unsigned 128-bit integer.
        cast = "::DECIMAL(38, 0)" if self.kinds[name].id == "uhugeint" else "" if plain else "::VARCHAR"
        return f"{identifier(self.found[name])}{cast} AS {identifier(name)}"

    def load(self, metric: Metric | None, workers: Workers) -> Model:
        """Call it in a transaction."""
        check_size(self.con, self.source, self.width)
        ordered = self.con.execute("SELECT current_setting('preserve_insertion_order')").fetchall()[0][0]
        columns, rows = ", ".join(map(self._selected, self.found)), _numbered(self.source)
        # Only a base table is sure to have the same rows at each reading in a transaction.
        is_table = is_base_table(self.con, self.definition.table)
        size = self.con.execute(f"SELECT count(*) FROM {self.source}").fetchall()[0][0] if is_table else 0
        in_pieces = size > 20 * ROW_GROUP  # or the rows would be in memory three times over
        apart = bool(ordered) and is_table and self.width > WIDE and not in_pieces
        if apart:
            # A last row holds the checksum, which another thread works out meanwhile.
            checksum = f"SELECT ({_checksum(self.row_hash, rows)})::UBIGINT AS {_HASH}"
            query = f"SELECT {columns}, 0::UBIGINT AS {_HASH} FROM {self.source} UNION ALL BY NAME {checksum}"
        else:
            # One scan gives the rows and their hashes, so they agree even if a file changes meanwhile.
            order = "" if ordered else f"ORDER BY {_NUMBER} ASC"
            query = f"SELECT {columns}, {self.row_hash} AS {_HASH} FROM {rows} {order}"
        relation = self.con.sql(query)
        parts: Iterable[pa.Table]
        if in_pieces:
            parts = (pa.Table.from_batches([batch]) for batch in relation.to_arrow_reader(ROW_GROUP))
        else:
            parts = [relation.to_arrow_table(ROW_GROUP)]
            size = len(parts[0]) - apart
        sums: list[int] = []

        def summed(part: pa.Table) -> pa.Table:
            sums.extend(int(view(chunk).sum()) for chunk in part.columns[-1].chunks)
            return part[:-1] if apart else part

        model = Model.load(self.definition, map(summed, parts), size, self.types, metric, workers)
        self.checksum = str(sum(sums) % (1 << 64))
        model.fingerprint = self._fingerprint(self.checksum)
        return model
