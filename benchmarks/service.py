"""The service: its cost over the same query in process, one-row latency, streaming, and many clients beside a writer.

python benchmarks/service.py [--shrink FACTOR] [--only speed|stream|soak] [--postgres CONNECTION]

`--postgres` is the connection string of a real PostgreSQL, beside which `stream` is timed. It gets a temporary table.
"""

import argparse
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import psutil
import psycopg
import pyarrow as pa
from adbc_driver_flightsql import dbapi
from timing import timings

import knnsql

CLIENTS = 32
PROTOCOLS = "Flight", "PostgreSQL"
LARGE = "SELECT id, knn_classify(a, b, c, d, 5) AS y FROM queries"
ONE_ROW = "SELECT knn_classify($1, $2, $3, $4, 5, model := 'small')"
# Each write relabels every example, so a result with two labels would have mixed two versions.
VERSION = "SELECT DISTINCT knn_classify(range / 50, 3) FROM range(5000)"
FIVE_COLUMNS = """CREATE {} TABLE five AS SELECT n::BIGINT AS id, sin(n)::FLOAT8 AS x, (n % 1000)::INT AS amount,
    'name ' || n AS name, DATE '2020-01-01' + (n % 2000)::INT AS day FROM generate_series(1, {}) t(n)"""

Figures = list[tuple[str, str]]


@contextmanager
def serving(path: Path, *flags: str) -> Iterator[tuple[subprocess.Popen[str], Callable[..., Any]]]:
    """A server on free loopback ports, and a function that connects to it over one of PROTOCOLS."""
    token = secrets.token_hex()
    command = [sys.executable, "-m", "knnsql", "serve", "--db", str(path), "--port", "0", "--pg-port", "0", *flags]
    variables = os.environ | {"KNNSQL_TOKEN": token}
    with (
        path.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            *_, postgres, _, flight = process.stdout.readline().split()
            ways = {
                "Flight": lambda: dbapi.connect(flight, {"username": "me", "password": token}, autocommit=True),
                "PostgreSQL": lambda: psycopg.connect(
                    postgres, user="me", password=token, autocommit=True, cursor_factory=psycopg.RawCursor
                ),
            }
            yield process, lambda protocol="Flight": ways[protocol]()
        finally:
            process.kill()


def latency(ask: Callable[[list[float]], Any], repeats: int) -> str:
    rng = np.random.default_rng(1)
    taken = np.array(timings(lambda: ask(rng.normal(size=4).tolist()), repeats + 10)[10:]) * 1000
    return f"median {np.median(taken):.1f} ms, 99th percentile {np.quantile(taken, 0.99):.1f} ms"


def speed(folder: Path, shrink: float) -> Figures:
    rows, repeats = max(int(1_000_000 / shrink), 100), max(int(2000 / shrink), 20)
    rng = np.random.default_rng(0)
    with knnsql.connect(str(folder / "speed.duckdb")) as con:
        for name, count in ("large", rows), ("small", min(rows, 10_000)):
            points = rng.normal(size=(4, count))
            labels = np.where(points.sum(axis=0) > 0, "Yes", "No")
            knnsql.fit(con, name, pa.table({**dict(zip("abcd", points, strict=True)), "y": labels}), label="y")
        queries = pa.table({"id": np.arange(rows), **dict(zip("abcd", rng.normal(size=(4, rows)), strict=True))})
        con.from_arrow(queries).create("queries")

    with (
        knnsql.connect(str(folder / "speed.duckdb"), read_only=True) as con,
        serving(folder / "speed.duckdb") as (_, connect),
        connect("Flight") as client,
        connect("PostgreSQL") as postgres,
        client.cursor() as cursor,
    ):
        ways = [lambda: con.sql(LARGE).to_arrow_table(), lambda: cursor.execute(LARGE).fetch_arrow_table()]
        if not ways[0]().equals(ways[1]()):
            raise SystemExit("The service and the process gave different rows.")
        rounds = [[timings(way, 1)[0] for way in ways] for _ in range(5)]
        here, served = (statistics.median(taken) for taken in zip(*rounds, strict=True))
        plain = timings(lambda: cursor.execute("FROM queries").fetch_arrow_table(), 9)
        return [
            (f"{rows:,} queries on {rows:,} × 4, warm, in process", f"{here:.2f} s"),
            ("The same through the service", f"{served:.2f} s, {served / here:.2f}x"),
            (f"{rows:,} stored rows through the service, with no search", f"{statistics.median(plain):.3f} s"),
            ("One row, in process", latency(lambda row: con.execute(ONE_ROW, row).fetchall(), repeats)),
            ("One row, over Flight", latency(lambda row: cursor.execute(ONE_ROW, row).fetchall(), repeats)),
            ("One row, over PostgreSQL", latency(lambda row: postgres.execute(ONE_ROW, row).fetchall(), repeats)),
        ]


def stream(folder: Path, shrink: float, real: str | None) -> Figures:
    """The time until libpq holds every row, and the server's peak memory as the rows grow tenfold."""
    rows, figures = max(int(1_000_000 / shrink), 100), []
    with duckdb.connect(folder / "stream.duckdb") as con:
        con.execute(FIVE_COLUMNS.format("", rows))
    with serving(folder / "stream.duckdb") as (process, connect), ExitStack() as stack:
        clients = {"knnsql": stack.enter_context(connect("PostgreSQL"))}
        if real:
            clients["PostgreSQL"] = stack.enter_context(psycopg.connect(real))
            clients["PostgreSQL"].execute(FIVE_COLUMNS.format("TEMP", rows))
        for binary in False, True:
            for name, client in clients.items():
                taken = statistics.median(timings(partial(client.execute, "SELECT * FROM five", binary=binary), 5))
                figures.append((f"{rows:,} × 5 from {name}, {'binary' if binary else 'text'}", f"{taken:.2f} s"))
        for copies in 1, 10:
            clients["knnsql"].execute(f"SELECT five.* FROM five, range({copies})")
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
            figures.append((f"The server's peak memory after {copies * rows:,} rows", f"{int(peak) >> 10} MiB"))
    return figures


def soak(folder: Path, shrink: float, protocol: str) -> Figures:
    """Any error or mixed version ends the benchmark. The server is killed while the writer is still at work."""
    path, duration = folder / f"soak_{protocol}.duckdb", max(60 / shrink, 2)
    with knnsql.connect(str(path)) as con:
        con.execute("CREATE TABLE examples AS SELECT range AS x, 0 AS version FROM range(100)")
        knnsql.fit(con, "versions", "examples", label="version")
    acknowledged, over, killed = [0], threading.Event(), threading.Event()

    def read() -> int:
        answered = 0
        with connect(protocol) as client, client.cursor() as cursor:
            while not over.is_set():
                floor = acknowledged[0]
                versions = cursor.execute(VERSION).fetchall()
                if len(versions) != 1 or versions[0][0] < floor:
                    raise SystemExit(f"A query after write {floor} saw the versions {versions}.")
                answered += 1
        return answered

    def write() -> None:
        try:
            with connect(protocol) as client, client.cursor() as cursor:
                while True:
                    cursor.execute("UPDATE examples SET version = version + 1")
                    acknowledged[0] += 1
        except dbapi.Error, psycopg.Error:
            if not killed.is_set():
                raise

    with ThreadPoolExecutor(CLIENTS + 1) as pool, serving(path, "--write") as (process, connect):
        writer, readers = pool.submit(write), [pool.submit(read) for _ in range(CLIENTS)]
        resident = []
        for _ in range(4):
            time.sleep(duration / 4)
            resident.append(psutil.Process(process.pid).memory_info().rss / 2**20)
        over.set()
        answered = sum(reader.result() for reader in readers)
        killed.set()
    writer.result()
    with duckdb.connect(path) as con:
        stored = con.execute("SELECT DISTINCT version FROM examples").fetchall()
    if stored not in ([(acknowledged[0],)], [(acknowledged[0] + 1,)]):
        raise SystemExit(f"{acknowledged[0]} writes were acknowledged, but the file holds the versions {stored}.")
    return [
        (
            f"{CLIENTS} {protocol} clients beside a writer, {duration:g} s",
            f"{answered:,} queries, no error and no mixed version",
        ),
        ("The server's memory after each quarter", ", ".join(f"{size:.0f}" for size in resident) + " MiB"),
        ("Acknowledged writes found after SIGKILL", f"all {acknowledged[0]:,}"),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=float, default=1, metavar="FACTOR", help="divide sizes and times by this")
    parser.add_argument("--only", choices=["speed", "stream", "soak"])
    parser.add_argument("--postgres", metavar="CONNECTION")
    arguments = parser.parse_args(argv)
    parts = {
        "speed": speed,
        "stream": partial(stream, real=arguments.postgres),
        "soak": lambda folder, shrink: [*soak(folder, shrink, protocol) for protocol in PROTOCOLS],
    }
    print("| measure | result |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else parts:
            for measure, result in parts[name](Path(folder), arguments.shrink):
                print(f"| {measure} | {result} |", flush=True)


if __name__ == "__main__":
    main()
