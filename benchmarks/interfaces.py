"""Every function through SQL, Python, the command line and the service."""

import argparse
import compileall
import logging
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from service import serving
from timing import timings

import knnsql

FEATURES = "age, income, joined, region"
FIT = "CALL knn_fit('m', 'examples', label := 'plan', replace := true)"
LEARN = "CALL knn_fit('learned', 'examples', label := 'plan', metric := 'learned', replace := true)"


class Job(NamedTuple):
    name: str
    sql: str
    command: tuple = ()  # by default, knnsql query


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
]


def best(function, runs):
    return min(timings(function, runs))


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


def in_process(jobs, runs, from_frames):
    with knnsql.connect("served.duckdb") as con:
        for name in ("queries", "gaps") if from_frames else ():
            con.register(name, con.table(name).df())
        return [
            best(lambda job=job: con.sql(job.sql.replace("CALL", "FROM")).to_arrow_table(), runs + 1) for job in jobs
        ]


def through_commands(jobs, runs):
    def command(job):
        arguments = job.command or ("query", job.sql, "-o", "out.parquet")
        subprocess.run(
            [sys.executable, "-m", "knnsql", *arguments, "--db", "main.duckdb"], check=True, capture_output=True
        )

    return [best(lambda job=job: command(job), runs) for job in jobs]


def through_service(jobs, runs):
    with serving(Path("served.duckdb"), "--write") as (_, connect), connect() as client, client.cursor() as cursor:
        return [best(lambda job=job: cursor.execute(job.sql).fetch_arrow_table(), runs + 1) for job in jobs]


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 300_000], metavar="N")
    logging.getLogger("knnsql").setLevel("ERROR")
    compileall.compile_dir(knnsql.__path__[0], quiet=1)  # as pip does
    for rows in parser.parse_args(argv).rows:
        runs = 2 if rows < 10_000 else 1
        print(f"\n| {rows:,} rows | SQL | data frames | command line | service |\n|---|--:|--:|--:|--:|")
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            prepare(rows)
            shutil.copy("main.duckdb", "served.duckdb")
            columns = [in_process(JOBS, runs, False), in_process(JOBS, runs, True)]
            columns += [through_commands(JOBS, runs), through_service(JOBS, runs)]
            for job, *seconds in zip(JOBS, *columns, strict=True):
                cells = (f"{one:.2f} s" if one >= 0.1 else f"{one * 1000:.0f} ms" for one in seconds)
                print(f"| {job.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.stderr)
