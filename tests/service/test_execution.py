"""Queries, writes and ingest."""

import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi

from knnsql.service.flight import messages

from .clients import MAIN_QUERY, act, refused


def test_parameters_stay_values(cursor):
    text = "'); DROP TABLE borrowers; --"
    assert cursor.execute("SELECT ?, ? IS NULL", (text, None)).fetchall() == [(text, True)]
    assert cursor.execute("SELECT $b - $a", pa.record_batch({"a": [1], "b": [10]})).fetchall() == [(9,)]
    assert cursor.execute("SELECT ? * 2", pa.record_batch({"0": [1, 2, 3]})).fetchall() == [(2,), (4,), (6,)]


def test_a_result_streams(cursor):
    # Held whole, this would take 8 TB.
    with cursor.execute("FROM range(1000000000000)").fetch_record_batch() as reader:
        assert reader.read_next_batch()["range"][:3].to_pylist() == [0, 1, 2]


def test_a_write_is_done_once_whether_or_not_its_result_is_fetched(writer, cursor):
    cursor.execute("CREATE TABLE notes (n INTEGER PRIMARY KEY)")
    cursor.execute("INSERT INTO notes VALUES (1)")
    assert cursor.execute("INSERT INTO notes VALUES (?) RETURNING n * 10", (2,)).fetchall() == [(20,)]
    cursor.executemany("INSERT INTO notes VALUES (?)", [(3,), (4,)])
    assert cursor.rowcount == 2
    with pytest.raises(dbapi.Error, match="(?i)constraint"):
        cursor.executemany("INSERT INTO notes VALUES (?)", [(5,), (1,)])
    with pytest.raises(dbapi.Error, match="(?i)constraint"):
        cursor.execute("BEGIN; INSERT INTO notes VALUES (6); INSERT INTO notes VALUES (1); COMMIT")
    assert writer.rows("FROM notes ORDER BY n") == [(1,), (2,), (3,), (4,)]


def test_one_client_fits_and_another_predicts_from_the_latest_rows(writer, cursor):
    cursor.execute("CREATE TABLE marks AS FROM (VALUES (0, 'low'), (10, 'high')) t(x, y)")
    cursor.execute("CALL knn_fit('marks', 'marks', label := 'y')")
    question = "SELECT knn_classify(4, 1, model := 'marks')"
    assert writer.rows(question) == [("low",)]
    cursor.execute("INSERT INTO marks VALUES (5, 'middle')")
    assert writer.rows(question) == [("middle",)]


def test_a_result_that_cannot_stream_has_a_limit(writer):
    with pytest.raises(dbapi.Error, match="over 64 MiB"):
        writer.rows("SELECT 1; FROM range(1000000000000)")


def test_ingest_modes(writer, cursor):
    name = 'odd "name"; Я'

    def ingest(values, mode):
        cursor.adbc_ingest(name, pa.table({"n": pa.array(values)}), mode)
        return [n for (n,) in writer.rows('FROM "odd ""name""; Я"')]

    with pytest.raises(dbapi.Error, match="NOT_FOUND.*no table"):
        ingest([1], "append")
    assert ingest([1], "create_append") == [1]
    assert ingest([2], "append") == [1, 2]
    with pytest.raises(dbapi.Error, match="ALREADY_EXISTS.*already a table"):
        ingest([3], "create")
    with pytest.raises(dbapi.Error, match="0042"):
        ingest(["0042"], "append")
    assert ingest([2.6], "append") == [1, 2, 2.6]
    assert ingest(["a"], "replace") == ["a"]


def test_a_comment_may_follow_the_semicolon(cursor):
    assert cursor.execute(f"{MAIN_QUERY}; -- who is late").fetchall() == [(101, "Yes"), (102, "No")]
    assert cursor.execute("SELECT ? + 1; /* next */", (1,)).fetchall() == [(2,)]


@pytest.mark.parametrize("sql", ["CHECKPOINT", "CALL checkpoint()", "VACUUM", "ANALYZE"])
def test_a_statement_of_one_word(writer, sql):
    assert writer.rows(sql) == []


def prepared_columns(server, sql):
    [body] = act(server, "CreatePreparedStatement", messages.pack("ActionCreatePreparedStatementRequest", query=sql))
    return pa.ipc.read_schema(pa.py_buffer(messages.unpack(body)[1].dataset_schema)).names


def test_a_prepared_call_has_its_columns_and_does_not_run(writer, cursor):
    fit = "CALL knn_fit('prepared', 'borrowers', label := 'overdue')"
    columns = prepared_columns(writer, fit)
    refused(writer, "SELECT knn_classify(1, 1, 1, model := 'prepared')", "no model 'prepared'")
    assert columns == cursor.execute(fit).fetch_arrow_table().column_names
    cursor.execute("CALL knn_drop('prepared')")
    cursor.execute("CALL knn_use('risk')")


def test_a_frozen_model_outlives_its_table_and_refuses_a_changed_copy(writer, cursor):
    cursor.execute("CREATE TABLE monthly AS FROM (VALUES (0, 'a'), (3, 'b')) t(x, y)")
    cursor.execute("CALL knn_fit('monthly', 'monthly', label := 'y', k := 1)")
    assert cursor.execute("CALL knn_freeze('monthly', 'march')").fetchall() == [("march", "march_examples", 2)]
    cursor.execute("DROP TABLE monthly")
    assert cursor.execute("SELECT knn_classify(4, 1, model := 'march')").fetchall() == [("b",)]
    cursor.execute("INSERT INTO march_examples VALUES (4, 'c')")
    refused(writer, "SELECT knn_classify(4, 1, model := 'march')", "is frozen")
    cursor.execute("CALL knn_drop('march'); CALL knn_drop('monthly'); DROP TABLE march_examples")


def test_only_a_statement_without_rows_is_prepared_as_an_update(writer):
    assert prepared_columns(writer, "DELETE FROM borrowers") == []
    assert prepared_columns(writer, "DELETE FROM borrowers RETURNING id") != []
    assert writer.rows("SELECT count(*) FROM borrowers") == [(6,)]
