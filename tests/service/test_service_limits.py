"""What the service refuses or stops, and that it goes on serving."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa
import pytest
import xlsxwriter
from adbc_driver_flightsql import dbapi
from programs import APPLICANTS, ENDLESS, TOKEN, make_bank, run, serving
from pyarrow import flight

import knnsql
from knnsql.service import protocol
from knnsql.service.access import Settings

SIGNED = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {TOKEN}".encode())])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for folder in (home / "open", home / "open-not"):
        folder.mkdir()
        (folder / "in.csv").write_text(APPLICANTS)
        with xlsxwriter.Workbook(folder / "in.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["age", "income"])
            sheet.write_row(1, 0, [42, 34])
    (home / "open" / "link.csv").symlink_to(home / "open-not" / "in.csv")
    return home


@pytest.fixture(scope="module")
def reader(home):
    with serving(make_bank(home / "read.duckdb"), "--allow-dir", home / "open") as server:
        yield server


@pytest.fixture(scope="module")
def writer(home):
    with serving(make_bank(home / "write.duckdb"), "--write", "--allow-dir", home / "open") as server:
        yield server


def refused(server, sql, words, **options):
    with pytest.raises(dbapi.Error, match=words) as caught:
        server.rows(sql, **options)
    assert "Traceback" not in str(caught.value)
    assert server.rows("SELECT knn_classify(42, 34, 3), count(*) FROM borrowers") == [("Yes", 6)]


def logged(server, *words):
    """Wait for a line of the log that has all of these."""
    deadline = time.monotonic() + 20
    while not any(all(word in line for word in words) for line in server.log.read_text().splitlines()):
        assert time.monotonic() < deadline, server.log.read_text()
        time.sleep(0.02)


def command(kind, **fields):
    return flight.FlightDescriptor.for_command(protocol.pack(kind, **fields))


def test_a_missing_or_wrong_token(reader):
    refused(reader, "SELECT 1", "needs its token", token=None)
    refused(reader, "SELECT 1", "token is wrong", token=TOKEN[:-1])
    refused(reader, "SELECT 1", "token is wrong", token=None, username=TOKEN, password="guess")


def test_a_ticket_is_no_use_without_the_token(reader):
    with flight.connect(reader.uri) as client:
        [endpoint] = client.get_flight_info(command("CommandStatementQuery", query="FROM borrowers"), SIGNED).endpoints
        with pytest.raises(flight.FlightUnauthenticatedError):
            client.do_get(endpoint.ticket).read_all()
        assert len(client.do_get(endpoint.ticket, SIGNED).read_all()) == 6


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM borrowers",
        "SELECT 1; DROP TABLE borrowers",
        "CREATE TABLE more AS SELECT 1",
        "WITH gone AS (DELETE FROM borrowers RETURNING id) FROM gone",
        "EXPLAIN ANALYZE DELETE FROM borrowers",
        "CALL knn_drop('risk')",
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
    refused(reader, sql.format(open=home / "open"), "read-only.*--write")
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


def test_files_in_an_allowed_folder_are_read_and_written(reader, writer, home):
    assert reader.rows(f"SELECT prediction FROM knn_predict('{home}/open/in.csv')") == [("Yes",), ("No",)]
    assert reader.rows(f"SELECT prediction FROM knn_predict('{home}/open/in.xlsx')") == [("Yes",)]
    writer.rows(f"COPY applicants TO '{home}/open/saved.csv'")
    assert (home / "open" / "saved.csv").read_text() == APPLICANTS


@pytest.mark.parametrize(
    "sql",
    [
        "FROM read_csv('{home}/open-not/in.csv')",
        "FROM read_text('{home}/open/../open-not/in.csv')",
        "FROM glob('{home}/*')",
        "FROM knn_predict('{home}/open-not/in.csv')",
        "FROM knn_predict('{home}/open-not/in.xlsx')",
        "FROM knn_predict('{home}/open/../open-not/in.xlsx')",
        "FROM knn_predict('{home}/open/link.csv')",
        "FROM knn_neighbors('{home}/open-not/*.csv')",
        "CALL knn_fit('outside', '{home}/open-not/in.csv', label := 'age')",
        "COPY borrowers TO '{home}/open-not/out.csv'",
    ],
)
def test_no_other_file_is_reached(writer, home, sql):
    refused(writer, sql.format(home=home), "--allow-dir")


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("SET enable_external_access = true", "settings"),
        ("RESET lock_configuration", "settings"),
        ("SET search_path = 'temp'", "settings"),
        ("PRAGMA threads = 1", "settings|locked"),
        ("CALL enable_profiling()", "locked"),
        ("LOAD '{home}/open/none.duckdb_extension'", "extensions"),
        ("ATTACH '{home}/open/other.duckdb'", "attached"),
        ("FROM parameters", "does not exist"),
        ("SELECT knn__anything(1)", "server itself"),
        ("BEGIN", "one request"),
        ("CREATE TEMP TABLE scratch AS SELECT 1", "one request"),
        ("-- nothing", "no SQL"),
        ("SELEC 1", "syntax error"),
        ("SELECT knn_classify(42, 34, 7)", "6 usable"),
        ("SELECT error(repeat('long ', 100000))", "long long"),
        ("SELECT if(range = 500000, error('late'), 1) FROM range(1000000)", "late"),
    ],
)
def test_settings_state_and_mistakes(writer, home, sql, words):
    with pytest.raises((dbapi.Error, pa.ArrowException, OSError), match=words):
        writer.rows(sql.format(home=home))
    assert writer.rows("SELECT knn_classify(42, 34, 3)") == [("Yes",)]


def test_oversized_and_malformed_messages(writer):
    refused(writer, f"SELECT '{'x' * 3 * 2**20}'", "limit of 2 MiB")
    refused(writer, "SELECT ?", "limit of 2 MiB", parameters=("x" * 3 * 2**20,))
    with flight.connect(writer.uri) as client:
        with pytest.raises(flight.FlightServerError, match="Flight SQL driver"):
            client.do_get(flight.Ticket(b"\xff not a ticket"), SIGNED).read_all()
        huge = pa.record_batch({"n": pa.repeat(0, 9 * 2**20)})
        ingest = command("CommandStatementIngest", table="huge", definition={"if_not_exist": 1})
        with pytest.raises(flight.FlightServerError, match="limit of 64 MiB"):
            upload, _ = client.do_put(ingest, huge.schema, SIGNED)
            with upload:
                upload.write(huge)
    refused(writer, "FROM huge", "does not exist")


def test_a_query_past_its_time_or_memory(tmp_path):
    with serving(make_bank(tmp_path / "bank.duckdb"), "--timeout", 2, "--memory-limit", "64MB") as server:
        refused(server, ENDLESS, "--timeout of 2 seconds")
        refused(server, "SELECT len(list(range)) FROM range(100000000)", "--memory-limit")


def test_a_cancelled_query_stops(reader):
    with reader.connect() as con, con.cursor() as cursor, ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: cursor.execute(f"{ENDLESS} -- first").fetchall())
        time.sleep(0.5)
        cursor.adbc_cancel()
        assert running.exception(20)
    logged(reader, " cancelled ", "-- first")


@pytest.mark.parametrize(
    ("action", "trace"),
    [
        (f"cursor.execute('{ENDLESS} -- second')", "-- second"),
        ("cursor.adbc_ingest('half', pa.RecordBatchReader.from_batches(batch.schema, some()))", "ingest into half"),
    ],
)
def test_a_client_that_dies_leaves_nothing_running_or_half_written(writer, action, trace):
    client = f"""if True:
        import time, pyarrow as pa
        from adbc_driver_flightsql import dbapi
        batch = pa.record_batch({{"n": [1, 2, 3]}})
        def some():
            yield batch
            time.sleep(60)
        cursor = dbapi.connect({writer.uri!r}, dict(username="me", password={TOKEN!r}), autocommit=True).cursor()
        print(flush=True)
        {action}
    """
    with subprocess.Popen([sys.executable, "-c", client], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.7)
        process.kill()
    logged(writer, " cancelled ", trace)
    refused(writer, "FROM half", "does not exist")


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


def test_keys_and_types_as_jdbc_asks_for_them(writer):
    writer.rows("CREATE TABLE people (id INT PRIMARY KEY); CREATE TABLE loans (owner INT REFERENCES people (id))")

    def ask(kind, *columns, **fields):
        with flight.connect(writer.uri) as client:
            [endpoint] = client.get_flight_info(command(kind, **fields), SIGNED).endpoints
            rows = client.do_get(endpoint.ticket, SIGNED).read_all().select(columns).to_pylist()
        return [tuple(row.values()) for row in rows]

    link = "pk_table_name", "pk_column_name", "fk_table_name", "fk_column_name"
    expected = [("people", "id", "loans", "owner")]
    assert ask("CommandGetPrimaryKeys", "column_name", "key_sequence", table="people") == [("id", 1)]
    assert ask("CommandGetImportedKeys", *link, table="loans") == expected
    assert ask("CommandGetExportedKeys", *link, table="people") == expected
    assert ask("CommandGetExportedKeys", *link, table="loans") == []
    assert ask("CommandGetCrossReference", *link, pk_table="people", fk_table="loans") == expected
    assert ask("CommandGetXdbcTypeInfo", "type_name", data_type=12) == [("VARCHAR",)]
    assert ask("CommandGetSqlInfo", "value", info=[3, 504]) == [(False,), ('"',)]
    assert ask("CommandGetTables", "table_name", table_pattern="peo%") == [("people",)]


def test_by_default_not_even_the_databases_own_file_is_reached(tmp_path, home):
    path = make_bank(tmp_path / "bank.duckdb")
    with serving(path) as server:
        for sql in (f"FROM read_blob('{path}')", f"FROM knn_predict('{home}/open/in.csv')"):
            refused(server, sql, "--allow-dir")


def test_with_a_flag_the_databases_own_files_are_the_only_exception(tmp_path, home):
    path = make_bank(tmp_path / "bank.duckdb")
    for flags in (["--allow-dir", home / "open"], ["--write"]):
        with serving(path, *flags) as server:
            assert server.rows(f"SELECT size FROM read_blob('{path}')") == [(path.stat().st_size,)]
            refused(server, f"FROM read_blob('{server.log}')", "--allow-dir")
            for own in (path, f"{path}.wal"):
                refused(server, f"COPY borrowers TO '{own}' (FORMAT csv, USE_TMP_FILE false)", "read-only|belongs to")


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("serve", "--db", tmp_path / "new.duckdb", "--write", "--port", port, status=1)
    assert f"port {port}" in done.stderr and "in use" in done.stderr
    assert not (tmp_path / "new.duckdb").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0"}, "--tls-cert and --tls-key"),
        ({"tls_cert": "cert.pem"}, "both"),
        ({"allow_dirs": ["no such folder"]}, "not a folder"),
        ({"allow_dirs": ["."], "tls_cert": "cert.pem", "tls_key": "key.pem"}, "read the key"),
        ({"token": "two words"}, "KNNSQL_TOKEN"),
    ],
)
def test_unsafe_settings_are_refused_before_anything_listens(settings, words):
    with pytest.raises(knnsql.Error, match=words):
        Settings(**{"token": TOKEN} | settings)


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("FROM knn_use('risk')", r"refuses knn_use\(\)"),
        ("FROM knn_predict('{home}/applicants.csv')", "--allow-dir"),
        ("CALL enable_profiling()", "server's settings"),
    ],
)
def test_a_refusal_is_told_apart_from_a_failure(reader, home, sql, words):
    refused(reader, sql.format(home=home), f"UNAUTHORIZED.*{words}")


@pytest.mark.parametrize("sql", ["BEGIN", "CREATE TEMP TABLE scratch AS SELECT 1"])
def test_a_request_that_needs_a_session_is_a_failure_and_no_refusal(reader, sql):
    refused(reader, sql, "^UNKNOWN.*one request")


@pytest.mark.parametrize(
    ("sql", "token"),
    [("SELECT knn_classify(42, 34, 7)", TOKEN), ("DROP TABLE borrowers", TOKEN), ("FROM t", "wrong"), ("FROM t", None)],
)
def test_an_error_ends_in_one_full_stop(reader, sql, token):
    refused(reader, sql, r"[^.]\. Detail", token=token)
