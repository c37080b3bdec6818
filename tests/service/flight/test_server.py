"""Flight SQL's methods and actions, and the server's start and end."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from programs import ENDLESS, ROOT, TOKEN, blocks_run_by, make_bank, run, serving, started
from pyarrow import flight

from knnsql.service.flight import messages

from ..clients import MAIN_QUERY, SIGNED, act, refused


def test_a_query_and_a_prepared_query(cursor):
    assert cursor.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
    for values, label in [((42, 34, 3), "Yes"), ((45, 36.5, 1), "No")]:
        assert cursor.execute("SELECT knn_classify(?, ?, ?)", values).fetchall() == [(label,)]


def test_there_are_no_flights_to_list_and_an_unknown_action_is_unimplemented(reader):
    with flight.connect(reader.uri) as client:
        assert list(client.list_flights(options=SIGNED)) == []
        assert "BeginTransaction" in [action.type for action in client.list_actions(SIGNED)]
    with pytest.raises(pa.ArrowNotImplementedError, match="no action 'BeginSavepoint'"):
        act(reader, "BeginSavepoint")


def test_the_catalog_and_schema_can_be_set_to_the_current_ones(reader):
    with reader.connect() as con:
        con.adbc_current_catalog, con.adbc_current_db_schema = "read", "main"
        assert (con.adbc_current_catalog, con.adbc_current_db_schema) == ("read", "main")
        with pytest.raises(dbapi.Error, match="(?i)invalid value"):
            con.adbc_current_catalog = "other"
        with pytest.raises(dbapi.Error, match="(?i)invalid name"):
            con.adbc_connection.set_options(**{"adbc.flight.sql.session.option.colour": "red"})


def test_a_statement_or_its_parameters_over_the_limit(writer):
    refused(writer, f"SELECT '{'x' * 3 * 2**20}'", "limit of 2 MiB", token=TOKEN)
    refused(writer, "SELECT ?", "limit of 2 MiB", parameters=("x" * 3 * 2**20,))


@pytest.mark.parametrize("ticket", [b"\xff not a ticket", messages.pack("CommandGetCatalogs")])
def test_a_ticket_that_the_server_did_not_give_out(reader, ticket):
    with flight.connect(reader.uri) as client, pytest.raises(pa.ArrowInvalid, match="Flight SQL driver"):
        client.do_get(flight.Ticket(ticket), SIGNED).read_all()


@pytest.mark.slow
def test_a_token_is_made_up_when_none_is_set(tmp_path):
    with started("serve", "--db", tmp_path / "new.duckdb", "--write", "--port", 0) as process:
        token, uri = (process.stdout.readline().split()[-1] for _ in range(2))
        signed_in = {"username": "me", "password": token}
        with dbapi.connect(uri, db_kwargs=signed_in, autocommit=True) as con, con.cursor() as cursor:
            assert cursor.execute("SELECT 1").fetchall() == [(1,)]
        assert len(token) >= 32
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)])
def test_every_acknowledged_write_outlives_the_server(tmp_path, stop, status):
    acknowledged = []
    with serving(tmp_path / "new.duckdb", "--write") as server, ThreadPoolExecutor(1) as pool:
        server.rows("CREATE TABLE log (n BIGINT)")

        def write():
            with pytest.raises(dbapi.Error), server.connect() as con, con.cursor() as cursor, con.cursor() as bulk:
                for n in range(100_000):
                    if n % 2:
                        bulk.adbc_ingest("log", pa.table({"n": [n]}), "append")
                    else:
                        cursor.executescript(f"INSERT INTO log VALUES ({n})")
                    acknowledged.append(n)

        writer = pool.submit(write)
        while len(acknowledged) < 20 and not writer.done():
            time.sleep(0.01)
        server.process.send_signal(stop)
        assert server.process.wait(10) == status
        writer.result()
    with duckdb.connect(tmp_path / "new.duckdb") as con:
        stored = [n for (n,) in con.execute("FROM log ORDER BY n").fetchall()]
    assert len(acknowledged) >= 20
    assert stored in (acknowledged, [*acknowledged, len(acknowledged)])


@pytest.mark.slow
def test_sigterm_stops_running_queries_and_frees_the_file(tmp_path):
    with serving(make_bank(tmp_path / "bank.duckdb"), "--write") as server, ThreadPoolExecutor(1) as pool:
        server.rows("INSERT INTO applicants VALUES (103, 1, 1)")

        def endless():
            with server.connect() as con, con.cursor() as cursor:
                cursor.adbc_statement.set_sql_query(ENDLESS)
                cursor.adbc_statement.execute_query()

        running = pool.submit(endless)
        time.sleep(0.5)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
        assert isinstance(running.exception(10), dbapi.Error)
    with duckdb.connect(tmp_path / "bank.duckdb") as con:
        assert con.execute("SELECT count(*) FROM applicants").fetchall() == [(3,)]


@pytest.mark.slow
def test_the_examples_in_the_docs(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KNNSQL_TOKEN", TOKEN)
    setup, start, *examples = blocks_run_by(__file__, "service.md")
    for line in setup.splitlines():
        run(*line.split()[1:])
    with started(*start.replace("31337", "0").split()[1:], KNNSQL_TOKEN=TOKEN) as process:
        port = process.stdout.readline().strip().rpartition(":")[2]
        names = {}
        for code, printed in zip(examples[::2], examples[1::2], strict=True):
            exec(code.replace("31337", port), names)
            assert capsys.readouterr().out == printed
        process.terminate()
        assert process.wait(10) == 0
    with duckdb.connect("bank.duckdb") as con:
        assert con.execute("FROM applicants WHERE id >= 900").fetchall() == [(900, 52, 40)]
