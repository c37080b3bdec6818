"""Whether a table's rows would fit in memory as examples."""

import functools
import re
from collections.abc import Callable

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.model.definition import Table
from knnsql.store.sources import from_clause

# At the peak of loading, a value is in Arrow, in the matrix and twice in a filter; a row has a label and bookkeeping.
BYTES_A_VALUE, BYTES_A_ROW = 24, 40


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


def check_size(con: DuckDBPyConnection, source: Table | str, width: int, is_table: bool) -> int | None:
    """Refuse a table or query whose rows would not fit, without reading them all. Returns a base table's size."""
    rows = from_clause(source)
    size = con.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0] if is_table else None

    def count_up_to(most: int) -> int:
        query = f"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT {most})"
        return int(con.execute(query).fetchall()[0][0] if size is None else size)

    check_count(count_up_to, width)
    return size


def most_rows(width: int, memory: float | None = None) -> int:
    return min(int((memory or _memory()) // (width * BYTES_A_VALUE + BYTES_A_ROW)), 2**31 - 64)


def check_count(count_up_to: Callable[[int], int], width: int) -> None:
    """`count_up_to` counts the rows, and may stop at the number that it is given."""
    few = most_rows(width, 2**28)
    if count_up_to(few + 1) > few and count_up_to((most := most_rows(width)) + 1) > most:
        raise Error(
            f"The examples would not fit in memory: there are more than {most:,} rows of {width:,} features, "
            f"which is all that {_memory() / 2**30:.1f} GiB can index. Fit on a view with fewer rows or features."
        )
