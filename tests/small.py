"""Tiny models, written in a line."""

import duckdb
import pytest


def fitted(con, columns, rows, options="", k=1):
    """Make the table ex, fit the model m on its column y, and return what fit found."""
    con.execute(f"CREATE OR REPLACE TABLE ex AS FROM (VALUES {rows}) t({columns})")
    return refit(con, options, k)


def refit(con, options="", k=1):
    result = con.execute(
        f"CALL knn_fit('m', 'ex', label := 'y', k := {k}, replace := true{options and ', ' + options})"
    )
    return dict(zip([column[0] for column in result.description], result.fetchall()[0], strict=True))


def one(con, select):
    """The only value, or the only row, of a SELECT."""
    (row,) = con.execute(f"SELECT {select}").fetchall()
    return row if len(row) > 1 else row[0]


def column(con, select):
    return [value for (value,) in con.execute(f"SELECT {select}").fetchall()]


def refused(con, sql, *words):
    with pytest.raises(duckdb.Error) as error:
        con.execute(sql).fetchall()
    for word in words:
        assert word in str(error.value)
