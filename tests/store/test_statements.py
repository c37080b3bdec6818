"""Telling what a statement does, checked against what a read-only DuckDB accepts."""

import duckdb
import pytest

from knnsql.store import statements


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("statements") / "d.duckdb"
    with duckdb.connect(path) as con:
        con.execute("CREATE TABLE t AS SELECT 1 AS a, 'x' AS update; CREATE SEQUENCE s; COPY t TO ?", [f"{path}.csv"])
    return path


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 'insert' AS \"delete\" /* nextval( */",
        "WITH w AS (FROM t) SELECT max(update), min((update)) FROM w",
        "WITH w AS (FROM t) SELECT update FROM w",
        "WITH w AS (DELETE FROM t RETURNING a) FROM w",
        "WITH w AS (SELECT 2) UPDATE t SET a = 2",
        "WITH w AS MATERIALIZED (UPDATE t SET a = 2 RETURNING a) FROM w",
        ";; DESCRIBE t",
        "SUMMARIZE t",
        "PIVOT t ON a",
        "CREATE TABLE p AS PIVOT t ON a",
        "create\u00a0or replace temporary view v as from t",
        "CREATE VIEW v AS FROM t",
        "COPY (SELECT a FROM t) TO '{path}.out'",
        "COPY t FROM '{path}.csv'",
        "SELECT NEXTVAL ('s')",
        "EXPLAIN FROM t",
        "EXPLAIN ANALYZE DELETE FROM t",
        "PREPARE p AS SELECT ?",
        "SET threads = 1",
        "COMMENT ON TABLE t IS 'x'",
        "TRUNCATE t",
    ],
)
def test_only_reads(path, sql):
    [statement] = duckdb.extract_statements(sql.format(path=path))
    with duckdb.connect(path, read_only=True) as con:
        try:
            con.execute(statement.query).fetchall()
            accepted = True
        except duckdb.InvalidInputException as error:
            assert "read-only" in str(error)
            accepted = False
    assert statements.only_reads(statement) == accepted


def test_only_a_call_that_manages_models_is_known_to_leave_nothing_behind():
    script = "CALL KNN_USE('m'); CALL knn_drop('m'); CALL enable_profiling(); CREATE TEMP TABLE knn_fit (a INT)"
    script += "; CHECKPOINT"
    assert [statements.manages(each) for each in duckdb.extract_statements(script)] == [True, True, False, False, False]
