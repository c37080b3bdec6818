"""Running knnsql as its users do: as a command, and as a server with the stock driver."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
KNNSQL = [sys.executable, "-m", "knnsql"]
TOKEN = "open-sesame-0123456789"
ENDLESS = "SELECT count(*) FROM range(1000000000000000) WHERE hash(range) = 1"

# Nearest to (42, 34) are 1, 2 and 3, which vote Yes, No and Yes. Nearest to (25, 80) are 4, 5 and 6, which all vote No.
BORROWERS = "id,age,income,overdue\n1,40,30,Yes\n2,45,36,No\n3,44,31,Yes\n4,24,82,No\n5,27,75,No\n6,30,85,No\n"
APPLICANTS = "id,age,income\n101,42,34\n102,25,80\n"


def environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("KNNSQL_")} | extra


def blocks_run_by(test, page):
    """The examples on a page of the docs that are marked for this test file to run."""
    marker = re.escape(f"<!-- run by {Path(test).relative_to(ROOT).as_posix()} -->")
    return re.findall(rf"{marker}\n```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_samples(folder):
    (folder / "borrowers.csv").write_text(BORROWERS)
    (folder / "applicants.csv").write_text(APPLICANTS)
    return folder


def make_bank(path):
    """A database with the two sample tables and the model risk."""
    import knnsql

    write_samples(path.parent)
    with knnsql.connect(str(path)) as con:
        for name in ("borrowers", "applicants"):
            source = f"read_csv('{path.parent / name}.csv', auto_type_candidates = ['BIGINT', 'VARCHAR'])"
            con.execute(f"CREATE TABLE {name} AS FROM {source}")
        knnsql.fit(con, "risk", "borrowers", label="overdue", k=3, scale="none")
    return path


def run(*arguments, status=0, input="", **variables):
    """Run a command to its end. Whatever its status, it shows no traceback and no colour."""
    command = [*KNNSQL, *map(str, arguments)]
    done = subprocess.run(
        command, input=input, env=environment(**variables), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    return done


@contextmanager
def started(*arguments, **variables):
    """A command that is still running."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*KNNSQL, *map(str, arguments)], env=environment(**variables), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


class Served:
    def __init__(self, process, announced, log):
        self.process, self.uri, self.log = process, announced.split()[-1], log
        self.pg_port = int(re.search(r"postgresql://\S+:(\d+)/", announced)[1])

    def postgres(self, **options):
        import psycopg

        defaults = {"host": "127.0.0.1", "port": self.pg_port, "user": "me", "password": TOKEN, "autocommit": True}
        return psycopg.connect(**defaults | options)

    def connect(self, token=TOKEN, **options):
        from adbc_driver_flightsql import DatabaseOptions, dbapi

        if token:
            options[DatabaseOptions.AUTHORIZATION_HEADER.value] = f"Bearer {token}"
        return dbapi.connect(self.uri, db_kwargs=options, autocommit=True)

    def rows(self, sql, parameters=None, **options):
        with self.connect(**options) as con, con.cursor() as cursor:
            return cursor.execute(sql, parameters).fetchall()


@contextmanager
def serving(database, *flags):
    """knnsql serve on free loopback ports."""
    log = Path(f"{database}.log")
    command = [*KNNSQL, "serve", "--db", str(database), "--port", "0", "--pg-port", "0", *map(str, flags)]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, env=environment(KNNSQL_TOKEN=TOKEN), stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):
        try:
            announced = process.stdout.readline()
            assert announced.startswith("Serving"), log.read_text()
            yield Served(process, announced, log)
        finally:
            process.kill()
