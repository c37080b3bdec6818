"""knnsql serve: the service, over Flight SQL and PostgreSQL's protocol."""

import os
import signal
from queue import SimpleQueue
from typing import Annotated

from typer import Option

from knnsql.cli import flags, signals
from knnsql.cli.command import Run, command, log
from knnsql.cli.flags import option
from knnsql.errors import require
lazy from knnsql.service.config import ServerConfig
lazy from knnsql.service.flight.server import Server as FlightServer
lazy from knnsql.service.pool import CursorPool
lazy from knnsql.service.postgres.server import Server as PostgresServer
lazy from knnsql.service.sandbox import lock_down

# The time that running requests get to end.
STOP_SECONDS = 1.0


@command("knnsql serve --db bank.duckdb --allow-dir data", flags.METRICS, flags.READING)
def serve(
    run: Run,
    host: Annotated[str, option("HOST", "The address to listen on. Any but loopback needs TLS.")] = "127.0.0.1",
    port: Annotated[int, option("PORT", "The port, or 0 for any that is free.", min=0, max=65535)] = 31337,
    pg_port: Annotated[
        int | None, option("PORT", "Also answer PostgreSQL's clients on this port, such as 5432.", min=0, max=65535)
    ] = None,
    write: Annotated[bool, Option("--write", help="Let clients change data, fit models and ingest rows.")] = False,
    allow_dir: Annotated[
        list[str] | None, option("FOLDER", "A folder or s3:// prefix that clients may reach. May be repeated.")
    ] = None,
    tls_cert: Annotated[str | None, option("FILE", "The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[str | None, option("FILE", "The certificate's private key, as PEM.")] = None,
    timeout: Annotated[float, option("SECONDS", "Stop a request after this long, or never if 0.", min=0)] = 300,
    memory_limit: Annotated[
        str | None, option("SIZE", "The memory that queries may use between them, such as 4GB.")
    ] = None,
    spill_dir: Annotated[
        str | None, option("FOLDER", "Let queries spill to this folder, which clients can then read.")
    ] = None,
    max_connections: Annotated[int, option("N", "How many PostgreSQL clients may be connected.", min=1)] = 100,
    max_transactions: Annotated[int, option("N", "How many transactions may be open.", min=1)] = 64,
    transaction_timeout: Annotated[
        float, option("SECONDS", "Roll back a transaction that is idle this long, or never if 0.", min=0)
    ] = 600,
    trust_clients: Annotated[
        bool, Option("--trust-clients", help="Start even where clients could read the database's file.")
    ] = False,
) -> None:
    """Serve a database over Arrow Flight SQL, and with --pg-port to PostgreSQL's clients.

    Clients need the token in KNNSQL_TOKEN, or else the random one that is printed at the start.
    """
    config = ServerConfig(
        host, port, write, allow_dir or (), tls_cert, tls_key, timeout, memory_limit, spill_dir,
        max_transactions, transaction_timeout, run.metrics, trust_clients, pg_port, max_connections,
    )  # fmt: skip
    if pg_port is not None:
        for module in "pygwire", "scramp", "sqlglot":
            require(module, "serve")
    con = run.connect(write=write, create=write)
    lock_down(con, config)
    pool = CursorPool(con, config)
    flight = FlightServer(con, pool, config)
    postgres = None if pg_port is None else PostgresServer(con, pool, config)

    received: SimpleQueue[int] = SimpleQueue()
    with signals.watching(dict.fromkeys([signal.SIGINT, signal.SIGTERM], signals.carry_on), received.put):
        if not os.environ.get("KNNSQL_TOKEN"):
            print(f"Token: {config.token}")
        addresses = f"{postgres.uri} and {flight.uri}" if postgres else flight.uri
        print(f"Serving {run.db} ({'writable' if write else 'read-only'}) at {addresses}", flush=True)
        status = 0 if received.get() == signal.SIGTERM else 130
        if postgres:
            postgres.stop()
        stopped = flight.stop(STOP_SECONDS / 2)
        ended = pool.close(STOP_SECONDS) and stopped.wait(STOP_SECONDS)
        log.info("The server has stopped.")
        if not ended:
            os._exit(status)  # A request is stuck. Every acknowledged write is in the write-ahead log.
        run.close()
    raise SystemExit(status)
