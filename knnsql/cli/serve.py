"""knnsql serve: the Flight SQL service."""

import os
import signal
from queue import SimpleQueue
from typing import Annotated

from typer import Option

from knnsql.cli import flags, signals
from knnsql.cli.common import Job, command, log


@command("knnsql serve --db bank.duckdb --allow-dir data", flags.METRICS, flags.READING)
def serve(
    job: Job,
    host: Annotated[
        str, Option("--host", metavar="HOST", help="The address to listen on. Any but loopback needs TLS.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="The port, or 0 for any that is free.")
    ] = 31337,
    write: Annotated[bool, Option("--write", help="Let clients change data, fit models and ingest rows.")] = False,
    allow_dir: Annotated[
        list[str] | None, Option(metavar="FOLDER", help="A folder whose files clients may reach. May be repeated.")
    ] = None,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="The certificate's private key, as PEM.")] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0, help="Stop a request after this long, or never if 0.")
    ] = 300,
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="The memory that queries may use between them, such as 4GB.")
    ] = None,
) -> None:
    """Serve a database over Arrow Flight SQL.

    Clients need the token in KNNSQL_TOKEN, or else the random one that is printed at the start.
    """
    import secrets

    from knnsql.service.access import Settings
    from knnsql.service.server import Server

    chosen = os.environ.get("KNNSQL_TOKEN")
    token = chosen or secrets.token_urlsafe(24)
    settings = Settings(
        token, host, port, write, allow_dir or (), tls_cert, tls_key, timeout, memory_limit, job.metrics
    )
    settings.check_port()  # Before the database, whose lock a server on that port is likely to hold.
    server = Server(job.connect(write=write, create=write), settings)

    heard: SimpleQueue[int] = SimpleQueue()
    with signals.watching(dict.fromkeys([signal.SIGINT, signal.SIGTERM], signals.carry_on), heard.put):
        if not chosen:
            print(f"Token: {token}")
        print(
            f"Serving {job.db} ({'writable' if write else 'read-only'}) at {settings.address(server.port)}", flush=True
        )
        status = 0 if heard.get() == signal.SIGTERM else 130
        ended = server.stop()
        log.info("The server has stopped.")
        if not ended:
            os._exit(status)  # A client has stopped reading. All that was acknowledged is in the write-ahead log.
        job.close()
    raise SystemExit(status)
