"""Ways to call a server, through ADBC and through plain Flight."""

import time

import pytest
from adbc_driver_flightsql import dbapi
from programs import TOKEN
from pyarrow import flight

from knnsql.service.flight import messages

MAIN_QUERY = "SELECT id, knn_classify(age, income, 3) FROM applicants ORDER BY id"
SIGNED = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {TOKEN}".encode())])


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
