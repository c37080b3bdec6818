"""Whether a table's rows would fit in memory as examples."""

import functools
import re
import sys
from collections.abc import Callable
lazy import resource  # Windows has none

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.store.quoting import Sql
from knnsql.store.sources import value_of

# At the peak of loading, a value is in Arrow, in the matrix and twice in a filter; a row has a label and bookkeeping.
BYTES_A_VALUE, BYTES_A_ROW = 24, 40


@functools.cache
def _machine_memory() -> float:
    """What DuckDB allows itself by default: most of the machine's, or of the container's."""
    with duckdb.connect() as con:
        text = value_of(con, t"SELECT current_setting('memory_limit')")
    size, unit = re.findall(r"([\d.]+) (.)", text)[0]
    return float(size) * 1024 ** "bKMGTP".index(unit)


def _memory() -> float:
    if sys.platform == "win32":
        return _machine_memory()
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([_machine_memory(), *(limit for limit in limits if limit > 0)])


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


def check_size(con: DuckDBPyConnection, source: Sql, width: int) -> None:
    """Refuse a view or query whose rows would not fit, without reading them all."""
    check_count(lambda most: value_of(con, t"SELECT count(*) FROM (SELECT 1 FROM {source} LIMIT {most})"), width)
