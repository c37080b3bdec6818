"""Requests that share a transaction, are cancelled, or lose their client."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from programs import ENDLESS, TOKEN

from knnsql.service.flight import messages
from knnsql.service.flight.ipc import flight_data

from .clients import logged, refused, transactional


def test_a_cancelled_query_stops(reader):
    with reader.connect() as con, con.cursor() as cursor, ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: cursor.execute(f"{ENDLESS} -- first").fetchall())
        time.sleep(0.5)
        cursor.adbc_cancel()
        assert running.exception(20)
    logged(reader, " cancelled ", "-- first")


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_result_stays_readable_after_the_transaction_s_next_statement(writer):
    with transactional(writer) as con, con.cursor() as source, con.cursor() as target:
        rows = source.execute("FROM range(3000000)").fetch_record_batch()
        assert target.adbc_ingest("piped", rows) == 3_000_000
        assert target.execute("SELECT count(DISTINCT range) FROM piped").fetchall() == [(3_000_000,)]


def test_a_result_that_is_left_unread_does_not_harm_its_transaction(writer):
    with transactional(writer) as con, con.cursor() as cursor, con.cursor() as other:
        cursor.execute("CREATE TABLE unharmed AS SELECT 1")
        for _ in range(3):
            assert cursor.execute("FROM range(1000000000000)").fetchone() == (0,)
        assert other.execute("FROM unharmed").fetchall() == [(1,)]
        with pytest.raises((dbapi.Error, pa.ArrowException, OSError), match="over 64 MiB"):
            cursor.fetch_arrow_table()
        con.commit()
    assert writer.rows("FROM unharmed") == [(1,)]
    writer.rows("DROP TABLE unharmed")


@pytest.mark.slow
def test_an_upload_that_is_cancelled_is_never_taken_for_complete(writer):
    batch = pa.record_batch({"n": [1]})
    ingest = messages.pack("CommandStatementIngest", table="cut", definition={"if_not_exist": 1, "if_exists": 2})
    upload = [
        messages.encode("FlightData", descriptor={"command": ingest}),
        *flight_data(batch.schema),
        *flight_data(batch),
    ]

    def endless(over):
        yield from upload
        over.wait()

    with grpc.insecure_channel(writer.uri.removeprefix("grpc://")) as channel:
        put = channel.stream_stream("/arrow.flight.protocol.FlightService/DoPut")
        for _ in range(20):
            call = put(endless(over := threading.Event()), metadata=[("authorization", f"Bearer {TOKEN}")])
            time.sleep(0.03)
            call.cancel()
            over.set()
    logged(writer, " cancelled ", "ingest into cut")
    refused(writer, "FROM cut", "does not exist")
