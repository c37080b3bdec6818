"""A write that names no transaction runs in its connection's, whichever token the driver has adopted, or is refused."""

import uuid

import grpc
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from programs import TOKEN
from pyarrow import flight

from knnsql.service.flight.messages import decode, encode, pack, unpack

ROW = pa.table({"n": [1]})


@pytest.fixture
def table(writer):
    name = f"t{uuid.uuid4().hex}"
    writer.rows(f"CREATE TABLE {name} (n BIGINT)")
    return name


class Driver:
    """Notes the token of each response, and leaves it to the test which one to adopt."""

    def __init__(self, channel):
        self.channel, self.token, self.offered = channel, f"Bearer {TOKEN}", []

    def call(self, method, *requests):
        stub = self.channel.stream_stream(f"/arrow.flight.protocol.FlightService/{method}")
        responses = stub(iter(requests), metadata=[("authorization", self.token)])
        results = list(responses)
        self.offered += [value for name, value in responses.initial_metadata() if name == "authorization"]
        return results

    def begin(self):
        [result] = self.call("DoAction", encode("Action", type="BeginTransaction"))
        return unpack(decode("Result", result).body)[1].transaction_id

    def roll_back(self, transaction_id):
        body = pack("ActionEndTransactionRequest", transaction_id=transaction_id, action=2)
        self.call("DoAction", encode("Action", type="EndTransaction", body=body))

    def ingest(self, table):
        command = pack("CommandStatementIngest", table=table, definition={"if_exists": 2})
        schema, batch = (pa.ipc.read_message(each.serialize()) for each in (ROW.schema, *ROW.to_batches()))
        self.call(
            "DoPut",
            encode("FlightData", descriptor={"type": 2, "command": command}, header=schema.metadata.to_pybytes()),
            encode("FlightData", header=batch.metadata.to_pybytes(), body=batch.body.to_pybytes()),
        )


@pytest.fixture
def driver(writer):
    with grpc.insecure_channel(writer.uri.removeprefix("grpc://")) as channel:
        yield Driver(channel)


def test_tokens_may_be_adopted_late_and_in_any_order(writer, driver, table):
    driver.call("Handshake")
    [driver.token] = driver.offered
    driver.roll_back(driver.begin())
    transaction_id = driver.begin()
    for token in list(driver.offered):
        driver.token = token
        driver.ingest(table)
        assert writer.rows(f"FROM {table}") == []
    driver.roll_back(transaction_id)
    driver.ingest(table)
    assert writer.rows(f"FROM {table}") == [(1,)]


def test_a_write_whose_transaction_is_in_doubt_is_refused(writer, driver, table):
    driver.begin()
    for token in f"Bearer {TOKEN}", f"Bearer {TOKEN} from-before-a-restart":
        driver.token = token
        with pytest.raises(grpc.RpcError, match="cannot tell whether its connection has one open"):
            driver.ingest(table)
    assert writer.rows(f"FROM {table}") == []


def test_a_transaction_that_was_abandoned_does_not_stop_a_new_client_at_its_address(writer, driver, table):
    driver.begin()
    successor = Driver(driver.channel)
    successor.call("Handshake")
    [successor.token] = successor.offered
    successor.ingest(table)
    assert writer.rows(f"FROM {table}") == [(1,)]


@pytest.mark.parametrize("is_exchanged", [False, True])
def test_connections_that_share_a_token_keep_their_own_transactions(writer, table, is_exchanged):
    with flight.connect(writer.uri) as client:
        token = client.authenticate_basic_token("me", TOKEN)[1].decode() if is_exchanged else f"Bearer {TOKEN}"
    options = {"adbc.flight.sql.authorization_header": token}
    with dbapi.connect(writer.uri, options) as first, dbapi.connect(writer.uri, options, autocommit=True) as second:
        for con, n in (first, 1), (second, 2):
            with con.cursor() as cursor:
                cursor.adbc_ingest(table, pa.table({"n": [n]}), "append")
        assert writer.rows(f"FROM {table}") == [(2,)]


def test_a_statement_that_was_prepared_under_autocommit_joins_a_later_transaction(writer, table):
    with writer.connect() as con, con.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} VALUES (?)", (1,))
        con.adbc_connection.set_autocommit(False)
        cursor.execute(f"INSERT INTO {table} VALUES (?)", (2,))
        assert writer.rows(f"FROM {table}") == [(1,)]
