"""The statements that the service refuses, and its limits on what clients can replace or hold."""

import duckdb
import pyarrow as pa
import pytest
from knnsql.service.access import Settings
from programs import run
from sample_files import save

from knnsql import Error
from knnsql.service import protocol, rules, server


@pytest.mark.parametrize(
    ("sql", "write"),
    [
        ("EXPLAIN ANALYZE BEGIN; INSERT INTO t VALUES (1)", True),
        ("EXPLAIN (ANALYZE) BEGIN; INSERT INTO t VALUES (1)", True),
        ("EXPLAIN ANALYZE SET VARIABLE a = 1", True),
        ("CREATE OR REPLACE TEMPORARY SECRET s (TYPE http); SELECT 1", True),
        ("EXPLAIN ANALYZE COPY t TO 'a.csv'", False),
    ],
)
def test_the_service_sees_through_explain(sql, write):
    with pytest.raises(Error, match="one request|refuses"):
        rules.check(duckdb.extract_statements(sql), write)


def test_the_service_takes_names_that_look_like_what_it_refuses():
    rules.check(duckdb.extract_statements("CREATE TABLE vault(secret int)"), True)
    for sql in ("FROM range(1) python_users(x)", "SELECT 1 AS copy, 'a' SIMILAR TO 'a'"):
        rules.check(script := duckdb.extract_statements(sql), False)
        assert statements.is_plain_query(script)


@pytest.mark.usefixtures("tiny_model")
def test_unfetched_results_have_a_total_limit(con, monkeypatch):
    monkeypatch.setattr(server, "ALL_HELD_BYTES", 2000)
    serving = server.Server(con, Settings("a-token-that-is-long-enough", "127.0.0.1", 0))
    try:
        tickets = [serving._hold(pa.table({"x": range(100)})) for _ in range(3)]
        names = [protocol.decode("Handle", protocol.unpack(ticket)[1].handle).held for ticket in tickets]
        assert list(serving._held) == names[1:]
    finally:
        serving.stop()


@pytest.mark.usefixtures("tiny_model")
def test_a_server_refuses_metrics_that_a_client_could_replace(con):
    metrics = save("open/m.py", "def gap(queries, examples): ...\n")
    done = run(
        "serve", "--db", "a.duckdb", "--port", "0", "--write", "--allow-dir", "open", "--metrics", metrics, status=1
    )
    assert "inside --allow-dir" in done.stderr
