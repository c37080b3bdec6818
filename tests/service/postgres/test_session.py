"""Queries, transactions, cursors, warnings and cancellation."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from programs import ENDLESS
from psycopg import errors
from pygwire import messages as pg_

from ..clients import MAIN_QUERY, logged
from .raw import raw


def test_a_prediction_with_parameters_prepared_or_not(pg):
    for prepare in False, True, True:
        assert pg.execute("SELECT knn_classify(%s, %s, %s)", [42, 34.0, 3], prepare=prepare).fetchall() == [("Yes",)]
    assert pg.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
    text = "'); DROP TABLE borrowers; --"
    assert pg.execute("SELECT %s, %s IS NULL", [text, None]).fetchall() == [(text, True)]


def test_a_model_is_replaced_with_parameters(pg):
    for k in 1, 2:
        pg.execute("CALL knn_fit('again', 'borrowers', label := 'overdue', k := %s, replace := true)", [k])
    assert pg.execute("SELECT knn_explain({'age': 1, 'income': 2}, model := 'again').voter_count").fetchone() == (2,)
    pg.execute("CALL knn_drop(%s)", ["again"])


def test_each_statement_has_its_tag(pg, table):
    script = f"""INSERT INTO {table} VALUES (1), (2); UPDATE {table} SET n = 3 WHERE n = 1; -- a comment; with this
        SELECT ';é'; DELETE FROM {table} RETURNING n; SET application_name = 'a;b'; SHOW application_name;
        DROP TABLE {table}"""
    results = [(one.statusmessage, one.description and sorted(one.fetchall())) for one in pg.execute(script).results()]
    assert results == [
        *(("INSERT 0 2", None), ("UPDATE 1", None), ("SELECT 1", [(";é",)]), ("DELETE 2", [(2,), (3,)])),
        *(("SET", None), ("SELECT 1", [("a;b",)]), ("DROP TABLE", None)),
    ]
    assert pg.execute("-- nothing").pgresult.status == psycopg.pq.ExecStatus.EMPTY_QUERY


def test_statements_that_come_together_are_atomic(pg, table):
    with pytest.raises(errors.UniqueViolation):
        pg.execute(f"INSERT INTO {table} VALUES (1); INSERT INTO {table} VALUES (1)")
    with pytest.raises(errors.UniqueViolation):
        pg.cursor().executemany(f"INSERT INTO {table} VALUES (%s)", [[2], [3], [2]])
    pg.cursor().executemany(f"INSERT INTO {table} VALUES (%s)", [[4], [5]])
    assert pg.execute(f"FROM {table} ORDER BY n").fetchall() == [(4,), (5,)]


def test_a_temporary_table_lasts_for_one_query(reader):
    with reader.postgres() as con:
        assert con.execute("CREATE TEMP TABLE t AS SELECT 7; FROM t").set_result(-1).fetchall() == [(7,)]
        with pytest.raises(errors.UndefinedTable):
            con.execute("FROM t")


def test_a_write_is_private_until_commit_and_undone_by_rollback(writer, table):
    with writer.postgres(autocommit=False) as con:
        for n, end, after in (1, con.rollback, []), (2, con.commit, [(2,)]):
            con.execute(f"INSERT INTO {table} VALUES (%s)", [n])
            assert con.execute(f"FROM {table}").fetchall() == [(n,)] and writer.rows(f"FROM {table}") == []
            end()
            assert writer.rows(f"FROM {table}") == after


def test_a_prediction_sees_its_transaction_s_examples(pg):
    pg.execute("BEGIN; UPDATE borrowers SET overdue = 'Maybe'")
    assert pg.execute("SELECT knn_classify(%s, 34, 3)", [42]).fetchall() == [("Maybe",)]
    assert pg.execute("ROLLBACK; SELECT knn_classify(42, 34, 3)").set_result(-1).fetchall() == [("Yes",)]


def test_a_failed_transaction_refuses_statements_and_does_not_commit(pg, table):
    pg.execute(f"BEGIN; INSERT INTO {table} VALUES (1)")
    with pytest.raises(errors.FeatureNotSupported, match="Protocol=7.4-1"):
        pg.execute("SAVEPOINT a")
    assert pg.info.transaction_status == psycopg.pq.TransactionStatus.INERROR
    with pytest.raises(errors.InFailedSqlTransaction):
        pg.execute(f"INSERT INTO {table} VALUES (2)")
    assert pg.execute("COMMIT").statusmessage == "ROLLBACK"
    assert pg.execute(f"FROM {table}").fetchall() == []


def test_a_conflict_is_a_serialization_failure(writer, pg):
    pg.execute("CREATE OR REPLACE TABLE contested AS SELECT 1 AS n")
    with writer.postgres(autocommit=False) as first:
        first.execute("UPDATE contested SET n = 2")
        with pytest.raises(errors.SerializationFailure):
            pg.execute("UPDATE contested SET n = 3")


def test_a_read_only_transaction(writer, table):
    with writer.postgres(autocommit=False) as con:
        con.read_only = True
        with pytest.raises(errors.ReadOnlySqlTransaction):
            con.execute(f"INSERT INTO {table} VALUES (1)")


@pytest.mark.parametrize(
    ("sql", "state"),
    [
        ("SELEC 1", "42601"),
        ("FROM absent", "42P01"),
        ("SELECT absent FROM borrowers", "42703"),
        ("SELECT absent(1)", "42883"),
        ("SELECT 'a'::INT", "22P02"),
        ("SELECT 300::TINYINT", "22003"),
        ("SELECT knn_classify(1, 1, 7)", "22023"),
        ("CREATE TABLE borrowers (n INT)", "42P07"),
        ("SELECT $1", "42P02"),
        ("SET threads = 1", "42501"),
        ("SET client_encoding = 'LATIN1'", "0A000"),
        ("BEGIN ISOLATION LEVEL SERIALIZABLE", "0A000"),
        ("COPY borrowers FROM STDIN", "0A000"),
        ("SELECT if(range = 200000, 'x', '1')::INT FROM range(300000)", "22P02"),
    ],
)
def test_an_error_has_its_sqlstate(pg, sql, state):
    with pytest.raises(psycopg.Error) as caught:
        pg.execute(sql)
    assert caught.value.sqlstate == state and pg.execute("SELECT 1").fetchall() == [(1,)]


def test_a_warning_reaches_only_the_client_that_caused_it(writer, pg):
    pg.execute("CREATE TABLE coats AS FROM (VALUES ('black', 1.5), ('white', 3.5)) t(colour, price)")
    pg.execute("CALL knn_fit('coats', 'coats', label := 'price', k := 1)")
    query, own, others = "SELECT knn_regress({'colour': %s}, model := 'coats')", [], []
    with writer.postgres() as other:
        pg.add_notice_handler(lambda notice: own.append(notice.message_primary))
        other.add_notice_handler(others.append)
        for _ in range(2):
            pg.execute(query, ["Black"])
            other.execute(query, ["black"])
    assert len(own) == 2 and "'Black'" in own[0] and not others
    pg.execute("CALL knn_drop('coats')")


def test_a_setting_is_the_client_s_own_or_says_that_it_has_no_effect(writer, pg):
    notices = []
    pg.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    pg.execute("SET extra_float_digits TO 3; SET DateStyle = 'ISO'; SET TIME ZONE 'Pacific/Chatham'")
    assert pg.execute("SHOW extra_float_digits").fetchall() == [("3",)]
    assert len(notices) == 1 and "AT TIME ZONE" in notices[0]
    with writer.postgres() as other:
        assert other.execute("SHOW extra_float_digits").fetchall() == [("1",)]
        assert other.execute("SELECT current_setting('TimeZone')").fetchall() != [("Pacific/Chatham",)]


@pytest.mark.parametrize("binary", [False, True])
def test_a_cursor_streams_in_parts_beside_other_statements(reader, binary):
    with reader.postgres(autocommit=False) as con, con.cursor("Its name", binary=binary) as cursor:
        cursor.execute("SELECT range FROM range(%s)", [10**12])
        assert cursor.fetchmany(2) == [(0,), (1,)]
        assert con.execute("SELECT 5").fetchall() == [(5,)]
        assert cursor.fetchmany(70_000)[-1] == (70_001,) and cursor.fetchone() == (70_002,)


def test_a_portal_is_suspended_and_resumed(reader):
    with raw(reader) as client:
        opening = pg_.Parse("", "FROM range(5)"), pg_.Bind("p", ""), pg_.Describe("P", "p"), pg_.Execute("p", 2)
        assert client.letters(*opening, pg_.Execute("p", 2), pg_.Execute("p", 2), pg_.Sync()) == "12TDDsDDsDCZ"
        assert client.letters(pg_.Execute("p", 0), pg_.Parse("", "SELECT 1"), pg_.Sync()) == "EZ"


def test_describing_a_write_does_not_run_it(writer, table):
    with raw(writer) as client:
        write = pg_.Parse("", f"INSERT INTO {table} VALUES (1)"), pg_.Describe("S", ""), pg_.Bind("", "")
        assert client.letters(*write, pg_.Describe("P", ""), pg_.Sync()) == "1tn2nZ"
    assert writer.rows(f"FROM {table}") == []


def test_rows_are_never_sent_in_another_type_than_the_client_was_told(writer, pg, table):
    with raw(writer) as client:
        assert client.letters(pg_.Parse("s", f"FROM {table}"), pg_.Describe("S", "s"), pg_.Sync()) == "1tTZ"
        pg.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT 1.5::FLOAT AS n")
        assert client.letters(pg_.Bind("", "s", result_formats=[1]), pg_.Execute("", 0), pg_.Sync()) == "2EZ"


@pytest.mark.parametrize("formats", [[1], [0, 0]])
def test_a_write_whose_rows_cannot_be_sent_is_undone(writer, table, formats):
    write = f"INSERT INTO {table} VALUES (1) RETURNING DATE '5877642-06-25 (BC)'"
    with raw(writer) as client:
        bind = pg_.Bind("", "", result_formats=formats)
        assert client.letters(pg_.Parse("", write), bind, pg_.Execute("", 0), pg_.Sync()) == "12EZ"
    assert writer.rows(f"FROM {table}") == []


def test_rows_never_follow_a_description_of_none(writer, table):
    with raw(writer) as client:
        parse, execute = pg_.Parse("", f"INSERT INTO {table} VALUES (1) RETURNING n"), pg_.Execute("", 0)
        assert client.letters(parse, pg_.Describe("S", ""), pg_.Bind("", ""), execute, pg_.Sync()) == "1tn2EZ"
        assert client.letters(pg_.Bind("", ""), pg_.Describe("P", ""), execute, pg_.Sync()) == "2TDCZ"
    assert writer.rows(f"FROM {table}") == [(1,)]


def test_after_an_error_even_a_simple_query_is_skipped_until_sync(writer, table):
    with raw(writer) as client:
        write = pg_.Parse("", f"INSERT INTO {table} VALUES (1)"), pg_.Bind("", ""), pg_.Execute("", 0)
        assert client.letters(pg_.Bind("", "absent"), pg_.Query("SELECT 1"), *write, pg_.Sync()) == "EZ"
        assert client.letters(pg_.Query(f"FROM {table}")) == "TCZ"


def test_a_failed_parse_does_not_leave_the_previous_statement_to_run(reader):
    with raw(reader) as client:
        assert client.letters(pg_.Parse("", "SELECT 1"), pg_.Parse("", "SAVEPOINT a"), pg_.Sync()) == "1EZ"
        assert client.letters(pg_.Bind("", ""), pg_.Execute("", 0), pg_.Sync()) == "EZ"


def test_a_prepared_show_gives_the_present_value(pg):
    for name in "first", "second":
        pg.execute(f"SET application_name = {name}")
        assert pg.execute("SHOW application_name", prepare=True).fetchall() == [(name,)]


def test_discard_all_leaves_nothing_for_the_connection_s_next_user(pg, table):
    pg.execute("SET application_name = mine; SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY")
    pg.execute("DISCARD ALL")
    assert pg.execute("SHOW application_name").fetchall() == [("",)]
    assert pg.execute(f"INSERT INTO {table} VALUES (1)").rowcount == 1


def test_a_seed_does_not_reach_another_client(reader):
    drawn = set()
    with reader.postgres() as one, reader.postgres() as other:
        for _ in range(2):
            one.execute("SELECT setseed(0.5)")
            drawn.add(other.execute("SELECT random()").fetchone())
    assert len(drawn) == 2


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_long_query_is_cancelled(writer, autocommit):
    with writer.postgres(autocommit=autocommit) as con, ThreadPoolExecutor(1) as pool:
        running = pool.submit(con.execute, ENDLESS)
        while not running.done():
            time.sleep(0.2)
            con.cancel_safe()
        assert isinstance(running.exception(), errors.QueryCanceled)
        con.rollback()
        con.cancel_safe()
        assert con.execute("SELECT 1").fetchall() == [(1,)]


def test_a_client_that_vanishes_leaves_nothing_running_or_written(writer, table):
    with raw(writer) as client:
        assert client.letters(pg_.Query(f"BEGIN; INSERT INTO {table} VALUES (1)")) == "CCZ"
        client.send(pg_.Query(f"{ENDLESS} AND '{table}' != ''"))
    logged(writer, " cancelled ", table)
    assert writer.rows(f"FROM {table}") == []
