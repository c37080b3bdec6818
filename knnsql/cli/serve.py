"""knnsql serve: the Flight SQL service."""

import os
import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Option

from knnsql.cli import flags, stopping
from knnsql.cli.common import Job, command, log
from knnsql.errors import Error


def _check_metrics(metrics: str, folders: list[str]) -> None:
    path = Path(metrics)
    for folder in folders:
        if any(place.is_relative_to(Path(folder).resolve()) for place in (path.resolve(), path.parent.resolve())):
            raise Error(
                f"The metrics file {metrics} is inside --allow-dir {folder}, where a client could replace it with code "
                "that the next start would run. Move it out of that folder."
            )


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
    settings = Settings(token, host, port, write, allow_dir or (), tls_cert, tls_key, timeout, memory_limit)
    if write and job.metrics:
        _check_metrics(job.metrics, allow_dir or [])
    settings.check_port()  # Before the database, whose lock a server on that port is likely to hold.
    server = Server(job.connect(write=write, create=write), settings)

    heard: list[int] = []
    done = threading.Event()

    def react(number: int) -> None:
        heard.append(number)
        done.set()

    with stopping.watching(dict.fromkeys([signal.SIGINT, signal.SIGTERM], stopping.carry_on), react):
        if not chosen:
            print(f"Token: {token}")
        print(
            f"Serving {job.db} ({'writable' if write else 'read-only'}) at {settings.address(server.port)}", flush=True
        )
        done.wait()
        status = 0 if heard[0] == signal.SIGTERM else 130
        ended = server.stop()
        log.info("The server has stopped.")
        if not ended:
            os._exit(status)  # A client has stopped reading. All that was acknowledged is in the write-ahead log.
        job.close()
    raise SystemExit(status)
