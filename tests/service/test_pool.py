"""Transactions, the limits on time, and the log."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from programs import ENDLESS, TOKEN, make_bank, serving

from .clients import MAIN_QUERY, logged, refused, transactional


@pytest.fixture
def table(writer, request):
    """The name of a new, empty table."""
    name = f"t{abs(hash(request.node.name))}"
    writer.rows(f"CREATE TABLE {name} (n INT PRIMARY KEY)")
    return name


WRITES = {
    "statement": lambda cursor, table, n: cursor.execute(f"INSERT INTO {table} VALUES ({n})"),
    "update": lambda cursor, table, n: cursor.executescript(f"INSERT INTO {table} VALUES ({n})"),
    "prepared": lambda cursor, table, n: cursor.execute(f"INSERT INTO {table} VALUES (?)", (n,)),
    "executemany": lambda cursor, table, n: cursor.executemany(f"INSERT INTO {table} VALUES (?)", [(n,)]),
    "ingest": lambda cursor, table, n: cursor.adbc_ingest(table, pa.table({"n": [n]}), "append"),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_is_private_until_commit_and_undone_by_rollback(writer, table, kind):
    with transactional(writer) as con, con.cursor() as cursor, con.cursor() as reading:
        for n, end, own, after in (1, con.rollback, [1], []), (2, con.commit, [2], [2]), (3, con.rollback, [2, 3], [2]):
            WRITES[kind](cursor, table, n)
            assert [n for (n,) in reading.execute(f"FROM {table} ORDER BY n").fetchall()] == own
            assert (n,) not in writer.rows(f"FROM {table}")
            end()
            assert [n for (n,) in writer.rows(f"FROM {table}")] == after


def test_a_transaction_keeps_its_snapshot_and_sees_its_own_tables(writer, table):
    with transactional(writer) as con, con.cursor() as cursor:
        cursor.execute("CREATE TABLE private AS SELECT 1 AS a")
        writer.rows(f"INSERT INTO {table} VALUES (1)")
        assert cursor.execute(f"FROM {table}").fetchall() == []
        assert cursor.execute("FROM private WHERE a = ?", (1,)).fetchall() == [(1,)]
        assert cursor.execute("SELECT knn_classify(?, ?, ?)", (42, 34, 3)).fetchall() == [("Yes",)]
        assert con.adbc_get_table_schema("private").names == cursor.adbc_execute_schema("FROM private").names == ["a"]


def test_closing_a_connection_rolls_back_at_once(writer, table):
    with transactional(writer) as con, con.cursor() as cursor:
        cursor.execute(f"DROP TABLE {table}")
    assert writer.rows(f"DROP TABLE {table}") == []


FAILURES = {
    "constraint": lambda cursor, table: cursor.execute(f"INSERT INTO {table} VALUES (1)"),
    "query": lambda cursor, table: cursor.execute("SELECT error('no') FROM range(3)").fetchall(),
    "script": lambda cursor, table: cursor.execute(f"INSERT INTO {table} VALUES (2); FROM nowhere"),
    "ingest": lambda cursor, table: cursor.adbc_ingest(table, pa.table({"n": ["0042"]}), "append"),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_after_a_failure_rollback_recovers_and_commit_is_an_error(writer, table, kind):
    with transactional(writer) as con, con.cursor() as cursor:
        for end in con.rollback, lambda: pytest.raises(dbapi.Error, con.commit).match("Aborted"):
            cursor.execute(f"INSERT INTO {table} VALUES (1)")
            with pytest.raises(dbapi.Error):
                FAILURES[kind](cursor, table)
            end()
            assert writer.rows(f"FROM {table}") == []


def test_after_a_failed_commit_no_write_commits_by_itself(writer, table):
    with transactional(writer) as con, con.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} VALUES (1)")
        writer.rows(f"INSERT INTO {table} VALUES (1)")
        with pytest.raises(dbapi.Error, match="Aborted"):
            con.commit()
        for write in WRITES.values():
            with con.cursor() as other, pytest.raises(dbapi.Error, match="transaction"):
                write(other, table, 2)
    assert writer.rows(f"FROM {table}") == [(1,)]


def test_autocommit_can_be_turned_back_on(writer, table):
    with transactional(writer) as con, con.cursor() as cursor:
        con.adbc_connection.set_autocommit(True)
        WRITES["ingest"](cursor, table, 1)
        assert writer.rows(f"FROM {table}") == [(1,)]


@pytest.mark.parametrize("sql", ["COMMIT", "EXPLAIN ANALYZE COMMIT", "BEGIN; SELECT 1; COMMIT"])
def test_sql_cannot_end_the_driver_s_transaction(writer, sql):
    with (
        transactional(writer) as con,
        con.cursor() as cursor,
        pytest.raises(dbapi.Error, match="already has a transaction"),
    ):
        cursor.execute(sql)


def test_a_read_only_server_takes_transactions(reader):
    with transactional(reader) as con, con.cursor() as cursor:
        for end in con.commit, con.rollback, con.commit:
            assert cursor.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
            end()


@pytest.mark.slow
def test_the_limits_on_transactions(tmp_path):
    flags = "--write", "--max-transactions", 1, "--transaction-timeout", 1
    with (
        serving(make_bank(tmp_path / "bank.duckdb"), *flags) as server,
        transactional(server) as first,
        transactional(server) as second,
        first.cursor() as one,
        second.cursor() as two,
    ):
        one.execute("DELETE FROM applicants")
        with pytest.raises(dbapi.Error, match="--max-transactions of 1"):
            two.execute("FROM applicants")
        logged(server, "idle past --transaction-timeout")
        assert len(two.execute("FROM applicants").fetchall()) == 2
        second.commit()
        with pytest.raises(dbapi.Error, match="NOT_FOUND.*--transaction-timeout of 1 seconds"):
            one.execute("FROM applicants")
        with pytest.raises(dbapi.Error, match="NOT_FOUND"):
            one.adbc_ingest("late", pa.table({"n": [1]}))
        first.rollback()
        assert len(one.execute("FROM applicants").fetchall()) == 2


@pytest.mark.slow
def test_a_request_past_its_time_is_stopped_even_if_the_client_does_not_read(tmp_path):
    with (
        serving(make_bank(tmp_path / "bank.duckdb"), "--timeout", 2) as server,
        server.connect() as con,
        con.cursor() as cursor,
    ):
        cursor.execute("FROM range(1000000000000) -- unread")
        refused(server, ENDLESS, "(TIMEOUT|57014).*--timeout of 2 seconds")
        logged(server, " timeout ", "-- unread")


def test_a_request_leaves_nothing_behind_for_the_next(writer):
    assert writer.rows("CREATE TEMP TABLE applicants AS SELECT 7; FROM applicants") == [(7,)]
    assert writer.rows(MAIN_QUERY) == [(101, "Yes"), (102, "No")]


def test_the_log_has_one_line_for_each_query_and_no_token(writer):
    writer.rows(f"SELECT 'logged once',\n'{TOKEN}' FROM range(3)")
    [line] = [line for line in writer.log.read_text().splitlines() if "logged once" in line]
    assert " ok rows=3 " in line
    assert TOKEN not in writer.log.read_text()


def test_warnings_reach_the_log(writer, cursor):
    cursor.execute("CREATE TABLE wide (a BIGINT, left_out BIGINT)")
    cursor.adbc_ingest("wide", pa.table({"a": [1]}), "append")
    logged(writer, "The new rows have no 'left_out'")


@pytest.mark.slow
def test_many_clients_beside_a_writer_see_whole_versions(writer):
    # Each UPDATE relabels every example, so a result with two labels would have mixed two versions.
    writer.rows("CREATE TABLE versions AS SELECT range AS x, 0 AS version FROM range(100)")
    writer.rows("CALL knn_fit('versions', 'versions', label := 'version')")
    question = "SELECT DISTINCT knn_classify(range / 50, 3, model := 'versions') FROM range(5000)"
    acknowledged, finished = [0], threading.Event()

    def read(_):
        with writer.connect() as con, con.cursor() as cursor:
            for _ in range(3):
                floor = acknowledged[-1]
                [(version,)] = cursor.execute(question).fetchall()
                assert version >= floor

    def write():
        while not finished.wait(0.02):
            writer.rows("UPDATE versions SET version = version + 1")
            acknowledged.append(len(acknowledged))

    with ThreadPoolExecutor(33) as pool:
        writing = pool.submit(write)
        try:
            list(pool.map(read, range(32)))
        finally:
            finished.set()
        writing.result()
    assert writer.rows(question) == [(acknowledged[-1],)]
