"""Signing in, TLS, the limits, and messages that make no sense."""

import random
import struct
import sys
import time
from contextlib import ExitStack, suppress

import psycopg
import pytest
import trustme
from programs import ENDLESS, TOKEN, make_bank, serving
from pygwire import messages as pg

from ..clients import MAIN_QUERY, logged, peak_mib
from .raw import raw


def test_a_wrong_password(reader):
    with pytest.raises(psycopg.OperationalError, match="password is wrong.*KNNSQL_TOKEN"):
        reader.postgres(password=TOKEN[:-1])


def test_nothing_runs_before_the_password(reader):
    with raw(reader, signed_in=False) as client:
        assert client.letters(pg.StartupMessage(params={"user": "me"}), pg.Query("FROM borrowers")) == "R"


def test_a_client_of_a_newer_protocol_is_told_ours(reader):
    with reader.postgres(max_protocol_version="latest", require_auth="scram-sha-256") as con:
        assert con.execute("SELECT 1").fetchall() == [(1,)]


def test_only_its_key_cancels_a_query(reader):
    with raw(reader) as client:
        client.send(pg.Query(ENDLESS))
        process_id, key = struct.unpack("!I4s", client.key)
        for given, is_stopped in (bytes(byte ^ 1 for byte in key), False), (key, True):
            time.sleep(0.2)
            with raw(reader, signed_in=False) as other:
                assert other.letters(pg.CancelRequest(process_id, given)) == ""
            client.socket.settimeout(20 if is_stopped else 0.3)
            with ExitStack() if is_stopped else pytest.raises(TimeoutError):
                client.socket.recv(1, 2)  # It only peeks.
        assert b"57014" in dict(client.until_ready())["E"]


@pytest.mark.slow
def test_tls_is_required_and_verified(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "root.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    with serving(make_bank(tmp_path / "bank.duckdb"), "--tls-cert", pem, "--tls-key", pem) as server:
        with server.postgres(sslmode="verify-full", sslrootcert=str(tmp_path / "root.pem")) as con:
            assert con.pgconn.ssl_in_use and con.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
        with pytest.raises(psycopg.OperationalError, match="needs TLS"):
            server.postgres(sslmode="disable")
        with raw(server, signed_in=False) as client:
            client.send(pg.SSLRequest(), pg.StartupMessage(params={"user": "me"}))
            assert client.file.read(1) == b"S" and b"Unencrypted" in client.receive()[1]


@pytest.mark.slow
def test_slow_and_idle_clients_hold_nothing_for_long(tmp_path):
    limits = "--max-connections", 3, "--timeout", 1, "--transaction-timeout", 1
    with serving(make_bank(tmp_path / "bank.duckdb"), "--write", *limits) as server, ExitStack() as stack:
        silent, dripping = (stack.enter_context(raw(server, signed_in=False)) for _ in range(2))
        unread, halfway = (stack.enter_context(raw(server)) for _ in range(2))
        idle = stack.enter_context(server.postgres())
        with pytest.raises(psycopg.OperationalError, match="--max-connections of 3"):
            server.postgres()
        unread.send(pg.Query("FROM range(1000000000000) -- unread"))
        halfway.send(pg.Query("SELECT 1").to_wire()[:-1])
        idle.execute("BEGIN; DELETE FROM borrowers")
        with pytest.raises(ConnectionError):
            for byte in pg.StartupMessage(params={"user": "me" * 100}).to_wire():
                dripping.send(bytes([byte]))
                time.sleep(0.1)
        assert silent.receive() is None and halfway.receive() is None
        logged(server, "pg:", "-- unread")
        with pytest.raises(psycopg.Error, match="--transaction-timeout"):
            idle.execute("COMMIT")
        with server.postgres() as first, server.postgres():
            assert first.execute("DELETE FROM borrowers").rowcount == 6


@pytest.mark.slow
def test_a_cursor_that_outlives_the_timeout_costs_neither_the_connection_nor_the_transaction(tmp_path):
    with serving(make_bank(tmp_path / "bank.duckdb"), "--write", "--timeout", 1) as server:
        with server.postgres() as first, server.postgres() as second:
            for con in first, second:
                con.execute("BEGIN; DECLARE c CURSOR FOR FROM range(1000000000); FETCH 1 c")
            first.execute("DELETE FROM applicants; DECLARE d CURSOR FOR FROM range(3); FETCH 1 d")
            time.sleep(4.5)  # By now the watchdog would have hung up.
            assert first.execute("COMMIT").statusmessage == "COMMIT"
            with pytest.raises(psycopg.errors.QueryCanceled, match="--timeout"):
                second.execute("FETCH 1 c")
        assert server.rows("FROM applicants") == []


def test_the_limits_on_what_a_connection_sends_and_holds(reader):
    for signed_in, head in (False, struct.pack("!I", 9000)), (True, b"Q" + struct.pack("!I", 3 << 20)):
        with raw(reader, signed_in) as client:
            client.send(head)
            [(letter, body)] = client.until_ready()
            assert letter == "E" and b"over the limit" in body
    with raw(reader) as client:
        assert client.letters(*(pg.Parse(f"s{n}", "SELECT 1") for n in range(2001)), pg.Sync()) == "1" * 2000 + "EZ"
        assert client.letters(pg.Query("DEALLOCATE ALL")) == "CZ"
        opened = [one for n in range(17) for one in (pg.Bind(f"p{n}", ""), pg.Execute(f"p{n}", 1))]
        assert client.letters(pg.Parse("", "FROM range(3)"), *opened, pg.Sync()) == "1" + "2Ds" * 16 + "2EZ"


def fuzzed(rng, messages):
    """Valid messages in any order, of which some are cut, changed or replaced by noise."""
    for message in rng.choices(messages, k=rng.randint(1, 12)):
        content = bytearray(message.to_wire())
        if (damage := rng.random()) < 0.25:
            content[rng.randrange(len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        elif damage < 0.3:
            content = content[: rng.randrange(len(content))] + rng.randbytes(rng.randrange(20))
        yield bytes(content)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_fuzzed_messages_neither_stop_the_server_nor_grow_it(tmp_path):
    rng = random.Random(0)
    before = [
        pg.StartupMessage(params={"user": "me"}),
        pg.SSLRequest(),
        pg.GSSEncRequest(),
        pg.CancelRequest(1, b"abcd"),
    ]
    before += [pg.SASLInitialResponse("SCRAM-SHA-256", b"n,,n=,r=abc"), pg.SASLResponse(b"c=biws,r=abc,p=AAAA")]
    texts = (
        "BEGIN",
        "COMMIT",
        "SELECT 1; FROM borrowers",
        "DECLARE p CURSOR FOR FROM range(9)",
        "FETCH 2 p",
        "",
        "SHOW a",
    )
    after = [*map(pg.Query, texts), *(pg.Parse("", text) for text in texts), pg.Sync(), pg.Flush(), pg.CopyData(b"a")]
    after += [pg.Parse("", "SELECT $1", [oid]) for oid in (0, 23, 1007, 1082, 1114, 1186, 1266, 1700, 2950, 3802)]
    after += [one for name in ("", "p") for one in (pg.Execute(name, 1), pg.Describe("P", name), pg.Close("P", name))]
    after += [
        pg.Bind(name, "", [1], [rng.randbytes(size)], [1]) for name in ("", "p") for size in (0, 4, 8, 12, 16, 40)
    ]
    after += [pg.Bind("", ""), pg.Bind("", "", [], [b"{1,{2}"]), pg.Describe("S", ""), *[pg.Execute("", 0)] * 5]

    def bombard(rounds):
        for number in range(rounds):
            with raw(server, signed_in=number % 2) as client, suppress(ConnectionError):
                client.send(*fuzzed(rng, after if number % 2 else before))
                client.socket.shutdown(1) if number % 4 < 2 else client.send(pg.Sync(), pg.Terminate(), bytes(5))
                client.socket.settimeout(0.3)
                with suppress(TimeoutError):  # A length may promise more than was sent.
                    answer = client.file.read()
                    assert b"XX000" not in answer, answer

    with serving(make_bank(tmp_path / "bank.duckdb"), "--write") as server:
        bombard(100)
        warm = peak_mib(server)
        bombard(400)
        assert peak_mib(server) - warm < 30 and "Traceback" not in server.log.read_text()
        with server.postgres() as con:
            assert con.execute(MAIN_QUERY).fetchall() == [(101, "Yes"), (102, "No")]
