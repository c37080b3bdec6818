"""Tables large enough for the quicker ways of loading and of listing neighbours."""

import numpy as np
import pytest
from small import one

from knnsql import api


def test_a_wide_table_is_loaded_value_for_value(con):
    columns = ", ".join(
        f"(range * {j + 2} % 1009)::{('DOUBLE', 'INT', 'DECIMAL(9, 2)')[j % 3]} c{j}" for j in range(20)
    )
    con.execute(f"CREATE TABLE t AS SELECT 'k' || range % 3 AS kind, {columns}, range % 2 AS y FROM range(40000)")
    con.execute("UPDATE t SET c7 = NULL WHERE rowid = 33333; CALL knn_fit('m', 't', label := 'y')")
    expected = np.column_stack([np.arange(40000) % 3, np.arange(40000)[:, None] * np.arange(2, 22) % 1009]).astype(
        float
    )
    expected[33333, 8] = np.nan
    rows = api.snapshot(con).rows
    np.testing.assert_array_equal(rows.matrix, expected)
    assert api.snapshot(con).rows is rows  # The checksum at load is that of the check.


def test_the_first_rows_may_all_have_been_deleted(con):
    con.execute(
        "CREATE TABLE t AS SELECT range AS n, NULL::INT AS blank, range % 7 AS x, range % 2 AS y FROM range(900)"
    )
    con.execute("DELETE FROM t WHERE n < 600")
    assert one(con, "(SELECT (features, id) FROM knn_fit('m', 't', label := 'y'))") == (["x"], "n")


@pytest.mark.parametrize("k", [2, 101])
@pytest.mark.parametrize("id", ["n::INT", "n::UBIGINT", "'r' || n", "DATE '2020-01-01' + n::INT", "n::DECIMAL(9, 2)"])
@pytest.mark.parametrize("label", ["n % 3", "n % 2 = 0", "n / 7", "(n / 7)::FLOAT", "'ab'[n % 2 + 1]::ENUM('b', 'a')"])
def test_neighbours_have_their_ids_and_labels_in_their_own_types(con, k, id, label):
    con.execute(f"CREATE TABLE t AS SELECT {id} AS id, n * n AS x, {label} AS y FROM range(150) AS r(n)")
    con.execute("CALL knn_fit('m', 't', label := 'y')")
    got = con.sql(f"SELECT neighbor_id, neighbor_label FROM knn_neighbors('SELECT -1 AS x', k := {k})")
    expected = con.sql(f"SELECT id, y FROM t ORDER BY x LIMIT {k}")
    assert got.types == expected.types and got.fetchall() == expected.fetchall()
