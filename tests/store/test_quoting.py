"""What goes into a t-string comes back from DuckDB unchanged."""

import duckdb
import pytest

from knnsql import Error
from knnsql.store.quoting import Sql, sql

AWKWARD = ["it's", 'a "b"', "'); DROP TABLE t; --", "$1 {x} \\", "名前"]


@pytest.mark.parametrize("value", [*AWKWARD, None, True, -3, 0.1, float("inf"), AWKWARD, {"it's": [1, 2]}])
def test_a_value_is_a_constant(value):
    assert duckdb.execute(sql(t"SELECT {value}")).fetchall() == [(value,)]


def test_names_are_quoted():
    values = [t"1 AS {name:id}" for name in AWKWARD]
    assert duckdb.sql(sql(t"SELECT {AWKWARD:ids} FROM (SELECT {values:list})")).columns == AWKWARD


def test_only_what_is_marked_as_sql_is_run():
    part = Sql("1 + 1")
    assert duckdb.execute(sql(t"SELECT {part}, {part + ' + 1'}")).fetchall() == [(2, "1 + 1 + 1")]


def test_a_nul_character_is_refused():
    with pytest.raises(Error, match="NUL"):
        sql(t"SELECT {chr(0)}")
