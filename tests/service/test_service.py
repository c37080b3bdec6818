"""The Flight SQL service, driven by the stock ADBC driver."""

import datetime
import decimal
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa
import pytest
import trustme
from adbc_driver_flightsql import DatabaseOptions, dbapi
from programs import TOKEN, blocks_run_by, make_bank, serving, started

import knnsql

MAIN_QUERY = "SELECT id, knn_classify(age, income, 3) FROM applicants ORDER BY id"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(make_bank(tmp_path_factory.mktemp("served") / "bank.duckdb"), "--write") as served:
        yield served


@pytest.fixture
def cursor(server):
    with server.connect() as con, con.cursor() as cursor:
        yield cursor


def everyday_calls(con):
    with con.cursor() as cursor:
        assert cursor.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
        for values, label in [((42, 34, 3), "Yes"), ((45, 36.5, 1), "No")]:
            assert cursor.execute("SELECT knn_classify(?, ?, ?)", values).fetchall() == [(label,)]
        assert cursor.adbc_ingest("new", pa.table({"age": [41, 26], "income": [30, 79]})) == 2
        assert cursor.execute("SELECT knn_classify(age, income, 3) FROM new").fetchall() == [("Yes",), ("No",)]
    [catalog] = con.adbc_get_objects().read_all().to_pylist()
    [schema] = catalog["catalog_db_schemas"]
    tables = {table["table_name"]: table["table_columns"] for table in schema["db_schema_tables"]}
    assert (catalog["catalog_name"], schema["db_schema_name"]) == ("bank", "main")
    assert {"applicants", "borrowers", "new"} <= tables.keys()
    assert [column["column_name"] for column in tables["applicants"]] == ["id", "age", "income"]


def test_query_prepared_query_listing_and_ingest(server):
    with server.connect() as con:
        everyday_calls(con)


def test_the_same_over_tls(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"
    with serving(make_bank(tmp_path / "bank.duckdb"), "--write", *tls) as server:
        assert server.uri.startswith("grpc+tls://")
        with server.connect(**{DatabaseOptions.TLS_ROOT_CERTS.value: authority.cert_pem.bytes().decode()}) as con:
            everyday_calls(con)
        with pytest.raises(dbapi.Error, match="certificate"):
            server.rows("SELECT 1")


def test_the_token_works_as_a_password(server):
    assert server.rows("SELECT 42", token=None, username="anyone", password=TOKEN) == [(42,)]


def test_a_token_is_made_up_when_none_is_set(tmp_path):
    with started("serve", "--db", tmp_path / "new.duckdb", "--write", "--port", 0) as process:
        token, uri = (process.stdout.readline().split()[-1] for _ in range(2))
        signed_in = {"username": "me", "password": token}
        with dbapi.connect(uri, db_kwargs=signed_in, autocommit=True) as con, con.cursor() as cursor:
            assert cursor.execute("SELECT 1").fetchall() == [(1,)]
        assert len(token) >= 32
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130


def test_server_info_and_table_details(server):
    server.rows("CREATE VIEW young AS SELECT id FROM applicants WHERE age < 30")
    with server.connect() as con:
        info = con.adbc_get_info()
        assert (info["vendor_name"], info["vendor_version"]) == ("knnsql", knnsql.__version__)
        assert con.adbc_get_table_types() == ["TABLE", "VIEW"]
        assert con.adbc_get_table_schema("borrowers").types == [pa.int64()] * 3 + [pa.string()]
        [views] = con.adbc_get_objects(table_types_filter=["VIEW"]).read_all().to_pylist()
        assert [view["table_name"] for view in views["catalog_db_schemas"][0]["db_schema_tables"]] == ["young"]
        with con.cursor() as cursor:
            assert cursor.adbc_execute_schema(MAIN_QUERY).types == [pa.int64(), pa.string()]


def test_values_arrive_in_their_own_types(cursor):
    cursor.execute("SELECT 1.50, DATE '2026-03-01', 'Жук', [1, 2], {'a': NULL::INT}, 'b'::ENUM('a', 'b'), NULL::DOUBLE")
    expected = decimal.Decimal("1.50"), datetime.date(2026, 3, 1), "Жук", [1, 2], {"a": None}, "b", None
    assert cursor.fetchall() == [expected]
    letters = cursor.execute("SELECT ['a', 'b'][range % 2 + 1]::ENUM('a', 'b') FROM range(140000)").fetch_arrow_table()
    assert letters[0].to_pylist() == ["a", "b"] * 70_000
    assert cursor.execute("SELECT 1 AS one WHERE false").fetch_arrow_table().column_names == ["one"]


def test_parameters_stay_values(cursor):
    text = "'); DROP TABLE borrowers; --"
    assert cursor.execute("SELECT ?, ? IS NULL", (text, None)).fetchall() == [(text, True)]
    assert cursor.execute("SELECT $b - $a", pa.record_batch({"a": [1], "b": [10]})).fetchall() == [(9,)]
    assert cursor.execute("SELECT ? * 2", pa.record_batch({"0": [1, 2, 3]})).fetchall() == [(2,), (4,), (6,)]


def test_a_result_streams(cursor):
    # Held whole, this would take 8 TB.
    with cursor.execute("FROM range(1000000000000)").fetch_record_batch() as reader:
        assert reader.read_next_batch()["range"][:3].to_pylist() == [0, 1, 2]


def test_wide_rows_fit_a_client_with_grpc_s_default_message_size(server):
    small = {DatabaseOptions.WITH_MAX_MSG_SIZE.value: str(4 * 2**20)}
    rows = server.rows("SELECT range, repeat('x', 5000) FROM range(4000)", **small)
    assert [number for number, _ in rows] == list(range(4000))


def test_a_write_is_done_once_whether_or_not_its_result_is_fetched(server, cursor):
    cursor.execute("CREATE TABLE notes (n INTEGER PRIMARY KEY)")
    cursor.execute("INSERT INTO notes VALUES (1)")
    assert cursor.execute("INSERT INTO notes VALUES (?) RETURNING n * 10", (2,)).fetchall() == [(20,)]
    cursor.executemany("INSERT INTO notes VALUES (?)", [(3,), (4,)])
    assert cursor.rowcount == 2
    with pytest.raises(dbapi.Error, match="(?i)constraint"):
        cursor.executemany("INSERT INTO notes VALUES (?)", [(5,), (1,)])
    with pytest.raises(dbapi.Error, match="(?i)constraint"):
        cursor.execute("BEGIN; INSERT INTO notes VALUES (6); INSERT INTO notes VALUES (1); COMMIT")
    assert server.rows("FROM notes ORDER BY n") == [(1,), (2,), (3,), (4,)]


def test_one_client_fits_and_another_predicts_from_the_latest_rows(server, cursor):
    cursor.execute("CREATE TABLE marks AS FROM (VALUES (0, 'low'), (10, 'high')) t(x, y)")
    cursor.execute("CALL knn_fit('marks', 'marks', label := 'y')")
    question = "SELECT knn_classify(4, 1, model := 'marks')"
    assert server.rows(question) == [("low",)]
    cursor.execute("INSERT INTO marks VALUES (5, 'middle')")
    assert server.rows(question) == [("middle",)]


def test_a_request_leaves_nothing_behind_for_the_next(server):
    assert server.rows("CREATE TEMP TABLE applicants AS SELECT 7; FROM applicants") == [(7,)]
    assert server.rows(MAIN_QUERY) == [(101, "Yes"), (102, "No")]


def test_a_result_that_cannot_stream_has_a_limit(server):
    with pytest.raises(dbapi.Error, match="over 64 MiB"):
        server.rows("SELECT 1; FROM range(1000000000000)")


def test_ingest_modes(server, cursor):
    name = 'odd "name"; Я'

    def ingest(values, mode):
        cursor.adbc_ingest(name, pa.table({"n": pa.array(values)}), mode)
        return [n for (n,) in server.rows('FROM "odd ""name""; Я"')]

    with pytest.raises(dbapi.Error, match="no table"):
        ingest([1], "append")
    assert ingest([1], "create_append") == [1]
    assert ingest([2], "append") == [1, 2]
    with pytest.raises(dbapi.Error, match="already a table"):
        ingest([3], "create")
    with pytest.raises(dbapi.Error, match="0042"):
        ingest(["0042"], "append")
    assert ingest([2.6], "append") == [1, 2, 2.6]
    assert ingest(["a"], "replace") == ["a"]


def test_the_log_has_one_line_for_each_query_and_no_token(server):
    server.rows(f"SELECT 'logged once',\n'{TOKEN}' FROM range(3)")
    [line] = [line for line in server.log.read_text().splitlines() if "logged once" in line]
    assert " ok rows=3 " in line
    assert TOKEN not in server.log.read_text()


def test_many_clients_beside_a_writer_see_whole_versions(server):
    # Each UPDATE relabels every example, so a result with two labels would have mixed two versions.
    server.rows("CREATE TABLE versions AS SELECT range AS x, 0 AS version FROM range(100)")
    server.rows("CALL knn_fit('versions', 'versions', label := 'version')")
    question = "SELECT DISTINCT knn_classify(range / 50, 3, model := 'versions') FROM range(5000)"
    acknowledged, finished = [0], threading.Event()

    def read(_):
        with server.connect() as con, con.cursor() as cursor:
            for _ in range(3):
                floor = acknowledged[-1]
                [(version,)] = cursor.execute(question).fetchall()
                assert version >= floor

    def write():
        while not finished.wait(0.02):
            server.rows("UPDATE versions SET version = version + 1")
            acknowledged.append(len(acknowledged))

    with ThreadPoolExecutor(33) as pool:
        writer = pool.submit(write)
        try:
            list(pool.map(read, range(32)))
        finally:
            finished.set()
        writer.result()
    assert server.rows(question) == [(acknowledged[-1],)]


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


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    make_bank(tmp_path / "bank.duckdb")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KNNSQL_TOKEN", TOKEN)
    start, client = blocks_run_by(__file__, "service.md")
    with started(*start.replace("31337", "0").split()[1:], KNNSQL_TOKEN=TOKEN) as process:
        port = process.stdout.readline().strip().rpartition(":")[2]
        exec(client.replace("31337", port), {})
        process.terminate()
        assert process.wait(10) == 0
    with duckdb.connect("bank.duckdb") as con:
        assert con.execute("FROM applicants WHERE id = 900").fetchall() == [(900, 51, 40)]


def test_a_comment_may_follow_the_semicolon(cursor):
    assert cursor.execute(f"{MAIN_QUERY}; -- who is late").fetchall() == [(101, "Yes"), (102, "No")]
    assert cursor.execute("SELECT ? + 1; /* next */", (1,)).fetchall() == [(2,)]


@pytest.mark.parametrize("before", ["", "SELECT 1; "])
def test_a_value_that_arrow_would_bend_arrives_as_text(cursor, before):
    most = str(2**128 - 1)
    big = f"'{most}'::UHUGEINT"
    cursor.execute(
        f"{before}SELECT 1 AS a, {big} AS a, '12:00:00+02'::TIMETZ, '101'::BIT, 123::BIGNUM, "
        f"[{{'n': 1, 'b c': {big}}}], MAP {{1: {big}}}"
    )
    assert cursor.fetchall() == [(1, most, "12:00:00+02", "101", "123", [{"n": 1, "b c": most}], [(1, most)])]
    assert [column[0] for column in cursor.description[:2]] == ["a", "a"]


def test_a_large_table_is_ingested_in_batches(cursor):
    table = pa.table({"text": ["x" * 500] * 40_000})
    assert cursor.adbc_ingest("large", table.to_reader(max_chunksize=10_000)) == 40_000
