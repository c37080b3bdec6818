"""Every function through SQL, Python, the command line and the service."""

import argparse
import compileall
import logging
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from service import PROTOCOLS, serving
from timing import timings

import knnsql

FEATURES = "age, income, joined, region"
NUMBERS = ["age", "income", "joined"]
FIT = "CALL knn_fit('m', 'examples', label := 'plan', replace := true)"
LEARN = "CALL knn_fit('learned', 'examples', label := 'plan', metric := 'learned', replace := true)"


class Job(NamedTuple):
    name: str
    sql: str
    command: tuple = ()  # by default, knnsql query

    def renamed(self):
        """The same job, with a name that no model has in place of NEW."""
        name = f"m{uuid.uuid4().hex}"
        return Job(self.name, self.sql.replace("NEW", name), tuple(word.replace("NEW", name) for word in self.command))


JOBS = [
    Job("`knn_fit`", FIT, ("fit", "examples", "--name", "m", "--label", "plan", "--replace")),
    Job("one row", "SELECT knn_classify(q, 5) FROM (FROM queries LIMIT 1) q"),
    Job("`knn_classify`", f"SELECT knn_classify({FEATURES}, 5) FROM queries"),
    Job("`knn_proba`", "SELECT knn_proba(queries, 5) FROM queries"),
    Job("`knn_explain`", f"SELECT knn_explain({FEATURES}, 5) FROM queries"),
    Job("`knn_predict`", "FROM knn_predict('queries')", ("score", "queries", "-o", "out.parquet")),
    Job("with `coverage`", "FROM knn_predict('queries', model := 'spend', coverage := 0.9)"),
    Job("`knn_neighbors`", "FROM knn_neighbors('queries')"),
    Job("`knn_join`", "FROM knn_join('queries', 'examples', same := ['region'])"),
    Job("`knn_outliers`", "FROM knn_outliers()", ("outliers", "-o", "out.parquet")),
    Job("`knn_impute`", "FROM knn_impute('gaps')", ("impute", "gaps", "-o", "out.parquet")),
    Job("`knn_evaluate`", "FROM knn_evaluate()", ("evaluate",)),
    Job("`knn_cross_predict`", "FROM knn_cross_predict()"),
    Job("`knn_tune`", "FROM knn_tune(max_k := 15)", ("tune", "--max-k", "15")),
    Job("`knn_importance`", "FROM knn_importance()"),
    Job("`knn_fit`, learned", LEARN),
    Job("`knn_predict`, learned", "FROM knn_predict('queries', model := 'learned')"),
    Job("`knn_join`, text", "FROM knn_join('typed', 'names')"),
    Job("`one_to_one`", f"FROM knn_join('queries', 'examples', features := {NUMBERS}, one_to_one := true)"),
    Job("`knn_clusters`", f"FROM knn_clusters('queries', features := {NUMBERS}, within := 0.02, min_rows := 5)"),
    Job("`knn_drift`", "FROM knn_drift('queries')", ("drift", "queries")),
    Job("`knn_freeze`", "CALL knn_freeze('m', 'NEW')", ("freeze", "m", "NEW")),
    Job("`per`", "FROM knn_evaluate(per := 'region')", ("evaluate", "--per", "region")),
    Job("`coverage` with `order_by`", "FROM knn_predict('queries', model := 'timed', coverage := 0.9)"),
    Job("`knn_evaluate` with `order_by`", "FROM knn_evaluate(model := 'timed')", ("evaluate", "--model", "timed")),
]


def customers(rng, rows):
    """Integers, a skewed decimal, a date and a category: unlike anything in workloads.py."""
    age, income = rng.integers(18, 90, rows), rng.lognormal(10.4, 0.6, rows).round(2)
    days = (20_000 - rng.exponential(1500, rows)).astype(np.int32)
    region = rng.choice(["north", "south", "east", "west", "islands"], rows, p=[0.4, 0.3, 0.15, 0.14, 0.01])
    spend = np.log(income) + age / 60 + (region == "north") / 2 + rng.normal(size=rows) / 2
    plan = np.array(["basic", "standard", "premium"])[np.digitize(spend, [11.2, 12.4])]
    columns = {"age": age, "income": income, "joined": pa.array(days).view(pa.date32()), "region": region}
    return pa.table({**columns, "plan": plan, "spend": spend})


def prepare(rows):
    """main.duckdb, with as many queries as examples."""
    rng = np.random.default_rng(7)
    examples, queries = customers(rng, rows), customers(rng, rows).select(range(4))
    with knnsql.connect("main.duckdb") as con:
        con.from_arrow(examples.drop_columns("spend")).create("examples")
        con.from_arrow(examples.drop_columns("plan")).create("spenders")
        con.from_arrow(queries).project("* REPLACE (income::DECIMAL(12, 2) AS income)").create("queries")
        con.execute("CREATE TABLE gaps AS SELECT * REPLACE (if(rowid % 10 = 0, NULL, income) AS income) FROM queries")
        con.execute(f"{FIT}; {LEARN}; CALL knn_fit('spend', 'spenders', label := 'spend')").fetchall()
        knnsql.fit(con, "timed", "spenders", label="spend", order_by="joined")
        syllables = np.array([first + second for first in "bdfghklmnprstvz" for second in ("a", "e", "i", "o", "un")])
        words = rng.choice(syllables, (2, 4, rows))
        names = sum(words[0, 1:], words[0, 0]) + " " + sum(words[1, 1:], words[1, 0])
        con.from_arrow(pa.table({"name": names})).create("names")
        con.execute("CREATE TABLE typed AS SELECT name[:3] || name[5:] AS name FROM names")


def first_and_later(jobs, run):
    """For each job, the time of its first run and of a later one."""
    return [timings(lambda job=job: run(job.renamed().sql), 2) for job in jobs]


def in_process(jobs, from_frames):
    with knnsql.connect("served.duckdb") as con:
        for name in ("queries", "gaps", "typed") if from_frames else ():
            con.register(name, con.table(name).df())
        return first_and_later(jobs, lambda sql: con.sql(sql.replace("CALL", "FROM")).to_arrow_table())


def through_commands(jobs):
    def command(job):
        arguments = job.command or ("query", job.sql, "-o", "out.parquet")
        subprocess.run(
            [sys.executable, "-m", "knnsql", *arguments, "--db", "main.duckdb"], check=True, capture_output=True
        )

    return [timings(lambda job=job: command(job.renamed()), 1) for job in jobs]


def through_service(jobs, protocol):
    with (
        serving(Path("served.duckdb"), "--write") as (_, connect),
        connect(protocol) as client,
        client.cursor() as cursor,
    ):
        if protocol == "Flight":
            return first_and_later(jobs, lambda sql: cursor.execute(sql).fetch_arrow_table())
        return first_and_later(jobs, cursor.execute)


def shown(seconds):
    return " / ".join(f"{one:.2f}" for one in seconds)


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 300_000], metavar="N")
    parser.add_argument("--last", type=int, default=len(JOBS), metavar="N", help="run only the last N jobs")
    given = parser.parse_args(argv)
    jobs = JOBS[-given.last :]
    logging.getLogger("knnsql").setLevel("ERROR")
    compileall.compile_dir(knnsql.__path__[0], quiet=1)  # as pip does
    for rows in given.rows:
        print(f"\n| {rows:,} rows, seconds | SQL | data frames | command line | Flight | PostgreSQL |")
        print("|---|--:|--:|--:|--:|--:|")
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            prepare(rows)
            shutil.copy("main.duckdb", "served.duckdb")
            columns = [in_process(jobs, False), in_process(jobs, True), through_commands(jobs)]
            columns += [through_service(jobs, protocol) for protocol in PROTOCOLS]
            for job, *seconds in zip(jobs, *columns, strict=True):
                print(f"| {job.name} | {' | '.join(map(shown, seconds))} |", flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.stderr)
