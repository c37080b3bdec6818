"""Ways to call a server, through ADBC, plain Flight and psycopg."""

import re
import time

import psycopg
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from programs import TOKEN
from pyarrow import flight

from knnsql.service.flight import messages

MAIN_QUERY = "SELECT id, knn_classify(age, income, 3) FROM applicants ORDER BY id"
SIGNED = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {TOKEN}".encode())])


def refused(server, sql, words, state=None, **options):
    """Over both protocols, unless there are `options` for Flight's driver. DENIED stands for each one's own code."""
    with pytest.raises(
        (dbapi.Error, pa.ArrowException, OSError), match=words.replace("DENIED", "UNAUTHORIZED")
    ) as caught:
        server.rows(sql, **options)
    assert "Traceback" not in str(caught.value)
    if not options:
        with server.postgres() as con, pytest.raises(psycopg.Error) as caught:
            con.execute(sql)
        assert re.search(words.replace("DENIED", "^42501"), f"{caught.value.sqlstate} {caught.value}")
        assert "Traceback" not in str(caught.value) and state in (None, caught.value.sqlstate)
    assert server.rows("SELECT knn_classify(42, 34, 3), count(*) FROM borrowers") == [("Yes", 6)]


def peak_mib(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def logged(server, *words):
    """Wait for a line of the log that has all of these."""
    deadline = time.monotonic() + 20
    while not any(all(word in line for word in words) for line in server.log.read_text().splitlines()):
        assert time.monotonic() < deadline, server.log.read_text()
        time.sleep(0.02)


def command(kind, **fields):
    return flight.FlightDescriptor.for_command(messages.pack(kind, **fields))


def transactional(server):
    """A connection with ADBC's default, which is autocommit off."""
    return dbapi.connect(server.uri, {"username": "me", "password": TOKEN})


def ask(server, kind, *columns, **fields):
    """The rows that a command gives, in these columns."""
    with flight.connect(server.uri) as client:
        [endpoint] = client.get_flight_info(command(kind, **fields), SIGNED).endpoints
        rows = client.do_get(endpoint.ticket, SIGNED).read_all().select(columns).to_pylist()
    return [tuple(row.values()) for row in rows]


def act(server, action, body=b""):
    """The bodies of an action's results."""
    with flight.connect(server.uri) as client:
        return [result.body.to_pybytes() for result in client.do_action(flight.Action(action, body), SIGNED)]
