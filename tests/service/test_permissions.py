"""Which statements a client may send."""

import duckdb
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from programs import TOKEN

import knnsql
from knnsql.service import permissions
from knnsql.store import statements

from .clients import refused


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM borrowers",
        "SELECT 1; DROP TABLE borrowers",
        "CREATE TABLE more AS SELECT 1",
        "WITH gone AS (DELETE FROM borrowers RETURNING id) FROM gone",
        "EXPLAIN ANALYZE DELETE FROM borrowers",
        "CALL knn_drop('risk')",
        "CALL knn_freeze('risk', 'old')",
        "FROM knn_fit('other', 'borrowers', label := 'overdue')",
        "FROM query('FROM knn_drop(''risk'')')",
        "COPY borrowers TO '{open}/out.csv'",
        "COPY\u00a0borrowers\u00a0TO '{open}/out.csv'",
        "WITH done AS (COPY borrowers TO '{open}/out.csv') SELECT 1",
        "FROM json_execute_serialized_sql("
        "json_serialize_sql('WITH c AS (COPY borrowers TO ''{open}/out.csv'') SELECT 1'))",
        "EXPORT DATABASE '{open}/out'",
    ],
)
def test_a_write_needs_the_flag(reader, home, sql):
    refused(reader, sql.format(open=home / "open"), "read-only.*--write", "25006")
    assert not list(home.glob("open/out*"))


def test_ingest_and_updates_need_the_flag(reader):
    with reader.connect() as con, con.cursor() as cursor:
        with pytest.raises(dbapi.Error, match="--write"):
            cursor.adbc_ingest("more", pa.table({"n": [1]}))
        with pytest.raises(dbapi.Error, match="--write"):
            cursor.executemany("DELETE FROM borrowers WHERE id = ?", [(1,)])


def test_reading_statements_of_every_kind_are_allowed(reader):
    assert reader.rows("SELECT 'delete' AS copy, 1 AS \"to\" -- knn_fit(") == [("delete", 1)]
    assert reader.rows("PIVOT (SELECT overdue FROM borrowers) ON overdue") == [(4, 2)]
    assert len(reader.rows("DESCRIBE applicants")) == len(reader.rows("PRAGMA table_info('applicants')")) == 3
    assert reader.rows("EXPLAIN SELECT 1")[0][0] == "physical_plan"


@pytest.mark.parametrize(
    ("sql", "write"),
    [
        ("EXPLAIN ANALYZE BEGIN; INSERT INTO t VALUES (1)", True),
        ("EXPLAIN (ANALYZE) BEGIN; INSERT INTO t VALUES (1)", True),
        ("EXPLAIN ANALYZE SET VARIABLE a = 1", True),
        ("CREATE OR REPLACE TEMPORARY SECRET s (TYPE http); SELECT 1", True),
        ("EXPLAIN ANALYZE COPY t TO 'a.csv'", False),
    ],
)
def test_the_rules_see_through_explain(sql, write):
    with pytest.raises(knnsql.Error, match="one request|refuses"):
        permissions.check(duckdb.extract_statements(sql), write)


def test_names_that_look_like_refused_words_are_allowed():
    permissions.check(duckdb.extract_statements("CREATE TABLE vault(secret int)"), True)
    for sql in ("FROM range(1) python_users(x)", "SELECT 1 AS copy, 'a' SIMILAR TO 'a'"):
        permissions.check(script := duckdb.extract_statements(sql), False)
        assert statements.is_plain_query(script)


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("SET enable_external_access = true", "settings"),
        ("RESET lock_configuration", "settings"),
        ("SET search_path = 'temp'", "setting"),
        ("PRAGMA threads = 1", "settings|locked"),
        ("CALL enable_profiling()", "locked"),
        ("LOAD '{home}/open/none.duckdb_extension'", "extensions"),
        ("ATTACH '{home}/open/other.duckdb'", "attached"),
        ("FROM parameters", "does not exist"),
        ("SELECT knn__anything(1)", "server itself"),
        ("CREATE TEMP TABLE scratch AS SELECT 1", "one request"),
        ("SELEC 1", "syntax error"),
        ("SELECT knn_classify(42, 34, 7)", "6 usable"),
        ("SELECT error(repeat('long ', 100000))", "long long"),
        ("SELECT if(range = 500000, error('late'), 1) FROM range(1000000)", "late"),
    ],
)
def test_settings_state_and_mistakes(writer, home, sql, words):
    refused(writer, sql.format(home=home), words)


@pytest.mark.parametrize(("sql", "words"), [("BEGIN", "one request"), ("-- nothing", "no SQL")])
def test_a_flight_request_is_complete(writer, sql, words):
    refused(writer, sql, words, token=TOKEN)
    assert writer.rows("SELECT knn_classify(42, 34, 3)") == [("Yes",)]
