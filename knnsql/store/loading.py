"""Reads a model's rows from their table, and tells by a fingerprint whether they have changed."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, unknown
from knnsql.model.definition import Definition
from knnsql.model.examples import Rows
from knnsql.names import find, resolve
from knnsql.neighbors.arrays import table_in_plain_layout, view
from knnsql.parallel import Workers
from knnsql.store.checksums import NUMBER, numbered, row_hash, total
from knnsql.store.memory import check_count, check_size
from knnsql.store.quoting import Sql, identifier, joined, sql
from knnsql.store.sources import NUMBERS, columns_of, is_base_table, value_of

ROW_GROUP = 122_880
# More values than this are read in pieces, or they would be in memory three times over.
WHOLE_VALUES = 10_000_000
# Past this many features, hashing takes long enough to be worth a thread of its own.
WIDE = 64
_HASH = identifier("knn hash")


def arrow_type(kind: DuckDBPyType, is_compared: bool) -> Sql:
    """The SQL type in which a column goes to Arrow. Labels and ids of the rarer types go as text, and are cast back."""
    if kind.id == "uhugeint":  # Arrow has no such integer
        return Sql("DECIMAL(38, 0)")
    if kind.id in ("union", "variant"):  # Arrow aborts the process on DuckDB's unions
        return Sql("VARCHAR")
    return Sql(kind if is_compared or kind.id in NUMBERS | {"varchar", "boolean", "enum"} else "VARCHAR")


def column_as(name: str, kind: DuckDBPyType, wanted: Sql) -> Sql:
    """SQL for a column, cast only if its type is not the wanted one."""
    return identifier(name) if wanted == str(kind) else sql(t"{name:id}::{wanted}")


@contextmanager
def among_examples(definition: Definition) -> Iterator[None]:
    """Examples are read on behalf of a query, so a message must say that the bad value is not the query's."""
    try:
        yield
    except Error as error:
        raise Error(f"Among the examples in {definition.table.name!r}: {error}") from None


def way_out(definition: Definition) -> str:
    """What else to do about examples that are not as a model needs them."""
    if definition.frozen_digest:
        return "or choose another model with knn_use and remove this one with knn_drop"
    return "or fit again with replace := true"


class Loader:
    """One model's columns in its table as it is now, and any `extra` ones."""

    def __init__(
        self,
        con: DuckDBPyConnection,
        definition: Definition,
        extra: Sequence[str] = (),
        present: dict[str, DuckDBPyType] | None = None,
    ) -> None:
        """`present` has the table's columns, if they are known."""
        self.con, self.definition = con, definition
        self.source, where = identifier(*definition.table), repr(definition.table.name)
        try:
            present = present or columns_of(con, self.source)
        except (duckdb.CatalogException, duckdb.BinderException, duckdb.IOException) as error:
            raise Error(
                f"Model {definition.name!r} cannot read its examples from {where}: "
                f"{str(error).splitlines()[0]} Restore it, {way_out(definition)}."
            ) from None
        self.present = present
        self.found: dict[str, str] = {}  # the table's spelling of each column
        for name in definition.columns:
            if (found := name if name in present else find(name, present)) is None:
                gone = unknown("column", name, present, where)
                raise Error(f"{gone} Model {definition.name!r} needs it: restore it, {way_out(definition)}.")
            self.found[name] = found
        self.extra = [find(name, self.found) or resolve("column", name, present, where) for name in extra]
        self.found = {name: name for name in self.extra} | self.found if extra else self.found
        self.kinds: Mapping[str, DuckDBPyType] = {name: present[found] for name, found in self.found.items()}
        self.types = {name: str(kind) for name, kind in self.kinds.items()}
        self.row_hash = row_hash({found: present[found] for found in self.found.values()})
        self.width = sum(feature.width for feature in definition.inputs)

    def fingerprint(self, checksum: str) -> str:
        return f"{int(checksum):016x}{hashlib.sha256(repr(self.types).encode()).hexdigest()[:16]}"

    def checksum(self, rows: int, threads: int) -> tuple[str, int]:
        """With the table's size. `rows` is a guess at that."""
        query = t"SELECT {total(self.row_hash)}, count(*) FROM {numbered(self.source)}"
        parts = min(threads, rows * self.width // 2_000_000)
        # DuckDB scans a row group on one thread, so a short, wide table is hashed in parts.
        if parts > 1 and rows < ROW_GROUP * threads and self.width > WIDE and self.rowids_count_up():
            cuts = [*(rows * part // parts for part in range(parts)), 1 << 62]
            sums = (
                t"SELECT sum({self.row_hash}) AS part, count(*) AS size FROM {self._by_rowid(low, high)}"
                for low, high in itertools.pairwise(cuts)
            )
            query = t"SELECT {total(t'part')}, sum(size) FROM ({joined(sums, ' UNION ALL ')})"
        [(checksum, size)] = self.con.execute(sql(query)).fetchall()
        return checksum, size

    def tail(self, base: Rows, size: int, checksum: str, workers: Workers) -> Rows | None:
        """The rows after the base's, if the table of this size and checksum is the base's rows and then those."""
        rows = t"(FROM {self.source} LIMIT {size - len(base)} OFFSET {len(base)})"
        sources = [sql(t"(SELECT row_number() OVER () + {len(base)} AS {NUMBER}, * FROM {rows})")]
        if self._has_rowids():
            sources.insert(0, self._by_rowid(len(base), size))
        for source in sources:
            table = self.con.sql(sql(t"SELECT {self.columns}, {self.row_hash} FROM {source}")).to_arrow_table()
            added = sum(int(view(chunk).sum()) for chunk in table.columns[-1].chunks)
            if self.fingerprint(str((int(checksum) - added) % (1 << 64))) == base.fingerprint:
                return self.rows_from([table], len(table), workers, checksum, base)
        return None

    def _by_rowid(self, low: int, high: int) -> Sql:
        """Some numbered rows. Until a row is deleted, rowids are the row numbers, and DuckDB can skip to one."""
        return sql(t"(SELECT rowid + 1 AS {NUMBER}, * FROM {self.source} WHERE rowid >= {low} AND rowid < {high})")

    def _has_rowids(self) -> bool:
        return not find("rowid", self.present) and is_base_table(self.con, self.definition.table)

    def rowids_count_up(self) -> bool:
        return self._has_rowids() and bool(value_of(self.con, t"SELECT max(rowid) + 1 = count(*) FROM {self.source}"))

    @property
    def selected(self) -> dict[str, Sql]:
        """The SQL for each column as it should reach Arrow."""
        options = self.definition.options
        compared = {*self.definition.input_names, *self.extra, options.order_by} - {options.label}
        return {n: column_as(self.found[n], kind, arrow_type(kind, n in compared)) for n, kind in self.kinds.items()}

    @property
    def columns(self) -> Sql:
        return joined(t"{column} AS {name:id}" for name, column in self.selected.items())

    def rows_from(
        self, parts: Iterable[pa.Table], size: int, workers: Workers, checksum: str = "0", after: Rows | None = None
    ) -> Rows:
        with among_examples(self.definition):
            parts = map(table_in_plain_layout, parts)
            rows = Rows.read(self.definition, parts, size, self.types, workers, self.extra, after)
        rows.fingerprint = self.fingerprint(checksum)
        return rows

    def load(self, workers: Workers, ordered: bool, is_table: bool) -> Rows:
        """Call it in a transaction. `ordered` is DuckDB's preserve_insertion_order. `is_table` is false for a view."""
        # Only a base table is sure to have the same rows at each reading in a transaction, and so has a size here.
        size = value_of(self.con, t"SELECT count(*) FROM {self.source}") if is_table else 0
        if is_table:
            check_count(lambda most: size, self.width)
        else:
            check_size(self.con, self.source, self.width)
        apart, source = bool(ordered and size) and self.width > WIDE, numbered(self.source)
        if apart:
            # A last row holds the checksum, which another thread works out meanwhile.
            checksum = t"SELECT (SELECT {total(self.row_hash)} FROM {source})::UBIGINT AS {_HASH}"
            query = t"SELECT {self.columns}, 0::UBIGINT AS {_HASH} FROM {self.source} UNION ALL BY NAME {checksum}"
        else:
            # One scan gives the rows and their hashes, so they agree even if a file changes meanwhile.
            order = t"" if ordered else t"ORDER BY {NUMBER} ASC"
            query = t"SELECT {self.columns}, {self.row_hash} AS {_HASH} FROM {source} {order}"
        relation, sums = self.con.sql(sql(query)), list[int]()

        def without_hashes(parts: Iterable[pa.Table], left: int) -> Iterator[pa.Table]:
            for part in parts:
                sums.extend(int(view(chunk).sum()) for chunk in part.columns[-1].chunks)
                if left or not size:
                    yield part[:left]
                left -= min(left, len(part))

        # An open reader would keep the transaction from being rolled back.
        with ExitStack() as readers:
            parts: Iterable[pa.Table]
            if size * self.width > WHOLE_VALUES:
                # Small pieces of long lists stay in the cache.
                step = 2048 if self.width > WIDE * len(self.definition.features) else ROW_GROUP
                parts = (pa.Table.from_batches([b]) for b in readers.enter_context(relation.to_arrow_reader(step)))
            else:
                parts = [relation.to_arrow_table(ROW_GROUP)]
                size = len(parts[0]) - apart
            rows = self.rows_from(without_hashes(parts, size), size, workers)
        rows.fingerprint = self.fingerprint(str(sum(sums) % (1 << 64)))
        return rows
