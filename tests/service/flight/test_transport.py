"""The token, TLS and the size of a message."""

import sys

import grpc
import pyarrow as pa
import pytest
import trustme
from adbc_driver_flightsql import DatabaseOptions, dbapi
from programs import TOKEN, make_bank, serving
from pyarrow import flight

from ..clients import MAIN_QUERY, SIGNED, command, logged, peak_mib, refused


def test_a_missing_or_wrong_token(reader):
    refused(reader, "SELECT 1", "needs its token", token=None)
    refused(reader, "SELECT 1", "token is wrong", token=TOKEN[:-1])
    refused(reader, "SELECT 1", "token is wrong", token=None, username=TOKEN, password="guess")


def test_the_token_works_as_a_password(writer):
    assert writer.rows("SELECT 42", token=None, username="anyone", password=TOKEN) == [(42,)]


def test_a_ticket_is_no_use_without_the_token(reader):
    with flight.connect(reader.uri) as client:
        [endpoint] = client.get_flight_info(command("CommandStatementQuery", query="FROM borrowers"), SIGNED).endpoints
        with pytest.raises(flight.FlightUnauthenticatedError):
            client.do_get(endpoint.ticket).read_all()
        assert len(client.do_get(endpoint.ticket, SIGNED).read_all()) == 6


def test_a_password_is_exchanged_for_a_bearer_token(reader):
    with flight.connect(reader.uri) as client:
        name, value = client.authenticate_basic_token("me", TOKEN)
        assert (name, value.decode().split()[:2]) == (b"authorization", ["Bearer", TOKEN])


@pytest.mark.slow
def test_a_query_over_tls(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"
    with serving(make_bank(tmp_path / "bank.duckdb"), *tls) as server:
        assert server.uri.startswith("grpc+tls://")
        with server.connect(**{DatabaseOptions.TLS_ROOT_CERTS.value: authority.cert_pem.bytes().decode()}) as con:
            assert con.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
        with pytest.raises(dbapi.Error, match="certificate"):
            server.rows("SELECT 1")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_large_message_without_the_token_is_not_read(tmp_path):
    with serving(make_bank(tmp_path / "bank.duckdb")) as server:
        before = peak_mib(server)
        with grpc.insecure_channel(server.uri.removeprefix("grpc://")) as channel:
            for method, mib in [("DoPut", 400), ("GetFlightInfo", 60), ("Handshake", 60), ("DoExchange", 60)]:
                with pytest.raises(grpc.RpcError) as caught:
                    channel.unary_unary(f"/arrow.flight.protocol.FlightService/{method}")(bytes(mib << 20))
                assert caught.value.code().name == ("UNIMPLEMENTED" if method == "DoExchange" else "UNAUTHENTICATED")
        assert peak_mib(server) - before < 30


@pytest.mark.slow
def test_an_upload_with_a_batch_over_the_limit_stores_nothing(writer):
    huge = pa.record_batch({"n": pa.repeat(0, 9 * 2**20)})
    ingest = command("CommandStatementIngest", table="huge", definition={"if_not_exist": 1})
    with flight.connect(writer.uri) as client, pytest.raises(pa.ArrowException, match="larger than max"):
        upload, _ = client.do_put(ingest, huge.schema, SIGNED)
        with upload:
            upload.write(huge.slice(0, 10))
            upload.write(huge)
    logged(writer, " cancelled ", "ingest into huge")
    refused(writer, "FROM huge", "does not exist")
