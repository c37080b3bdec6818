"""Every function and command through SQL, Python, the command line and the service, beside what its parts explain."""

import argparse
import compileall
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from parts import Parts, best, process
from service import serving

import knnsql
from knnsql.report.page import MOST_JUDGED

FEATURES = "age, income, joined, region"
POINTS = "[age::DOUBLE, income::DOUBLE], [42, 35000]"
FIT = "CALL knn_fit('m', 'examples', label := 'plan', replace := true)"
ONE_ROW = "SELECT knn_classify(q, 5) FROM (FROM queries LIMIT 1) q"
INSERT = "INSERT INTO examples FROM examples LIMIT 1"


class Job(NamedTuple):
    """`work` is the parts of one run on an indexed model, besides passing on its result."""

    name: str
    sql: str
    work: object  # Parts -> seconds
    command: tuple = ()  # by default, knnsql query
    python: object = None  # connection -> anything; by default, the SQL on a data frame
    before: str = ""  # run, and not timed, before each run


class Shape(NamedTuple):
    """As many queries as examples. The larger shapes run only the jobs that they bear on."""

    name: str
    rows: int
    columns: int = 4
    labels: int = 3
    models: int = 2
    jobs: tuple = ()


FEW = ("the row form", "`knn_proba`", "`knn_evaluate`", "one row", "`knn_fit`")
SHAPES = [
    Shape("1,000 rows", 1_000),
    Shape("1,000,000 rows", 1_000_000),
    Shape("10,000 rows, 200 columns", 10_000, columns=200, jobs=FEW),
    Shape("100,000 rows and labels", 100_000, labels=100_000, jobs=FEW),
    Shape("1,000 rows, 500 models", 1_000, models=500, jobs=("one row", "`knn_fit`", "`knn_use`")),
]


def scoring(parts):
    return parts.statement + parts.udf + parts.search(5)


def judging(parts):
    return parts.statement + parts.search(6) + parts.vote(6)


JOBS = [
    Job("`knn_classify`", f"SELECT knn_classify({FEATURES}, 5) FROM queries", scoring),
    Job("the row form", "SELECT knn_classify(queries, 5) FROM queries", scoring),
    Job("`knn_regress`", "SELECT knn_regress(queries, 5, model := 'spend') FROM queries", scoring),
    Job("`knn_proba`", "SELECT knn_proba(queries, 5) FROM queries", scoring),
    Job("`knn_explain`", f"SELECT knn_explain({FEATURES}, 5) FROM queries", scoring),
    Job("`knn_predict`", "FROM knn_predict('queries')", scoring),
    Job("`knn_neighbors`", "FROM knn_neighbors('queries')", scoring),
    Job(
        "`knn_distance`",
        f"SELECT knn_distance({POINTS}) FROM queries",
        lambda parts: sum(
            parts.sql(f"SELECT {call}{POINTS}) FROM queries") for call in ("nothing(age, ", "list_distance(")
        ),
    ),
    Job("`knn_evaluate`", "FROM knn_evaluate()", judging, ("evaluate",)),
    Job("`knn_confusion`", "FROM knn_confusion()", judging),
    Job("`knn_thresholds`", "FROM knn_thresholds(positive := 'premium')", judging),
    Job(
        "`knn_tune`",
        "FROM knn_tune(max_k := 15)",
        # One search, then 15 values of k under three weightings, with 8 voters on average.
        lambda parts: parts.statement + parts.search(16) + 45 * parts.vote(8),
        ("tune", "--max-k", "15"),
    ),
    # Once with all four features, and once on a new index without each.
    Job("`knn_importance`", "FROM knn_importance()", lambda parts: 5 * judging(parts) + 4 * parts.build),
    Job("one row", ONE_ROW, lambda parts: parts.statement),
    Job("one row after an INSERT", ONE_ROW, lambda parts: parts.statement + parts.load, before=INSERT),
    Job(
        "`knn_fit`",
        FIT,
        lambda parts: parts.statement + parts.load + parts.commit,
        ("fit", "examples", "--name", "m", "--label", "plan", "--replace"),
        lambda con: knnsql.fit(con, "m", "examples", label="plan", replace=True),
    ),
    Job("`knn_use`", "CALL knn_use('m')", lambda parts: parts.call + parts.commit, ("use", "m")),
    Job(
        "`knn_drop`",
        "CALL knn_drop('spare')",
        lambda parts: parts.call + parts.commit,
        ("drop", "spare"),
        before="CALL knn_fit('spare', 'queries', label := 'region', features := ['age'])",
    ),
]


def customers(rng, shape):
    """Whole numbers, a skewed decimal, a date and a category: unlike anything in workloads.py."""
    rows = shape.rows
    age, income = rng.integers(18, 90, rows), rng.lognormal(10.4, 0.6, rows).round(2)
    days = (20_000 - rng.exponential(1500, rows)).astype(np.int32)
    region = rng.choice(["north", "south", "east", "west", "islands"], rows, p=[0.4, 0.3, 0.15, 0.14, 0.01])
    spend = np.log(income) + age / 60 + (region == "north") / 2 + rng.normal(size=rows) / 2
    plan = np.array(["basic", "standard", "premium"])[np.digitize(spend, [11.2, 12.4])]
    columns = {"age": age, "income": income, "joined": pa.array(days).view(pa.date32()), "region": region}
    if shape.labels > 3:
        plan = np.char.add("plan ", rng.permutation(rows).astype(str))
    columns |= {f"use {j}": rng.gamma(2, size=rows) for j in range(shape.columns - 4)}
    return pa.table({**columns, "plan": plan, "spend": spend})


def prepare(shape):
    """main.duckdb, and the queries as files."""
    rng = np.random.default_rng(7)
    examples, queries = customers(rng, shape), customers(rng, shape).select(range(shape.columns))
    pq.write_table(queries, "queries.parquet")
    with knnsql.connect("main.duckdb") as con:
        con.from_arrow(examples.drop_columns("spend")).create("examples")
        con.from_arrow(examples.drop_columns("plan")).create("spenders")
        con.from_arrow(queries).project("* REPLACE (income::DECIMAL(12, 2) AS income)").create("queries")
        con.execute(f"{FIT}; CALL knn_fit('spend', 'spenders', label := 'spend'); COPY queries TO 'queries.csv'")
        for number in range(2, shape.models):
            knnsql.fit(con, f"m{number}", "examples", label="plan")


def command(*arguments, **settings):
    return process("-m", "knnsql", *arguments, "--db", "main.duckdb", **settings)


def cell(seconds, explained):
    shown = f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1000:.1f} ms"
    return f"{shown} ({seconds / explained:.1f}×)"


def fetch(con, sql, rows):
    """The quicker way for the size: `sql` binds a statement twice, and `execute` copies its result once more."""
    with warnings.catch_warnings(action="ignore"):
        return (con.sql if rows > 10_000 else con.execute)(sql).to_arrow_table()


def in_process(jobs, rows, runs):
    """For each job: its cells for SQL and Python, and its seconds. Each result is kept in a table of served.duckdb."""
    found = {}
    with knnsql.connect("served.duckdb") as con, con.cursor() as frames:
        knnsql.register(frames)
        frames.register("queries", con.table("queries").df())
        parts = Parts(con)
        converting = best(lambda: frames.sql("FROM queries").to_arrow_table(), runs)
        for place, job in enumerate(jobs):

            def before(job=job):
                return job.before and con.execute(job.before).fetchall()

            before()
            result = fetch(con, job.sql, rows)
            seconds = best(lambda job=job: fetch(con, job.sql, rows), runs, before)
            cells = [cell(seconds, job.work(parts) + parts.passing(result))]
            con.from_arrow(result).create(f"result_{place}")
            python = job.python or (lambda con, job=job: fetch(con, job.sql, rows))
            cells.append(
                cell(
                    best(lambda python=python: python(frames), runs, before),
                    seconds + converting * ("queries" in job.sql),
                )
            )
            found[job.name] = cells, seconds
        return found, parts


def through_commands(jobs, found, parts, runs):
    for job in jobs:

        def before(job=job):
            return job.before and command("query", job.before)

        arguments = job.command or ("query", job.sql, "-o", "out.parquet")
        seconds = best(lambda arguments=arguments: command(*arguments), runs, before)
        explained = parts.start + found[job.name][1] + (0 if job.command else parts.writing("out.parquet"))
        if job.name not in ("`knn_distance`", "`knn_use`", "`knn_drop`"):
            explained += parts.load + (0 if "one row" in job.name or job.sql == FIT else parts.first_search)
        if job.name in ("`knn_tune`", "`knn_importance`") and parts.first_search < parts.numba:
            explained += parts.numba
        found[job.name][0].append(cell(seconds, explained))


def through_service(jobs, found, rows, runs):
    with serving(Path("served.duckdb"), "--write") as (_, connect), connect() as client, client.cursor() as cursor:

        def fetched(sql):
            return sql and cursor.execute(sql).fetch_arrow_table()

        for _ in range(20 if rows < 10_000 else 2):  # until it has loaded numba, as one that has been at work has
            fetched("SELECT knn_classify(queries, 5) FROM queries")
        for place, job in enumerate(jobs):
            seconds = best(lambda job=job: fetched(job.sql), runs + 1, lambda job=job: fetched(job.before))
            carrying = best(lambda place=place: fetched(f"FROM result_{place}"), runs)
            found[job.name][0].append(cell(seconds, found[job.name][1] + carrying))


def without_sql(found, parts, runs):
    """The commands and Python functions that have no SQL function."""
    cold = parts.start + parts.load + parts.first_search
    predicting, judged = found["`knn_predict`"][1], found["`knn_evaluate`"][1]

    def row(name, arguments, explained, python="", **settings):
        seconds = best(lambda: command(*arguments, **settings), runs)
        print(f"| {name} | | {python} | {cell(seconds, explained)} | |", flush=True)

    with knnsql.connect("main.duckdb", read_only=True) as con:
        seconds = best(lambda: knnsql.score(con, "queries.parquet", "out.parquet"), runs + 1)
    writing = parts.writing("out.parquet")
    python = cell(seconds, parts.opening + predicting + writing)
    row("`score`", ("score", "queries.parquet", "-o", "out.parquet"), cold + predicting + writing, python)
    row("`load`", ("load", "queries.csv", "--table", "loaded", "--append"), parts.start + parts.reading("queries.csv"))
    row("`models`", ("models",), parts.start)
    row("`shell`, one row", ("shell",), parts.start + parts.load + parts.statement, input=ONE_ROW)
    explaining = ("explain", "age=42", "income=35000", "joined=2020-05-17", "region=north")
    # The model, and again without each of four features.
    row("`explain`", explaining, parts.start + 5 * parts.load)
    # The report tunes up to k = 50, and the votes grow with the square of that. Then it judges at k = 1.
    tuning = found["`knn_tune`"][1] * (50 / 15) ** 2 + found["`knn_importance`"][1] + judged
    sampled = tuning * min(1, MOST_JUDGED / len(parts.queries)) + 4 * parts.load
    charts = best(lambda: process("-c", "import jinja2, matplotlib.figure"), runs)
    row(
        "`report`",
        ("report", "-o", "out.html"),
        max(cold, parts.start + parts.numba) + charts + judged + sampled,
    )

    def first_answer():
        began = time.perf_counter()
        with serving(Path("main.duckdb")) as (_, connect), connect() as client, client.cursor() as cursor:
            cursor.execute(ONE_ROW).fetchall()
            return time.perf_counter() - began

    seconds = min(first_answer() for _ in range(runs))
    print(f"| `serve`, to its first answer | | | {cell(seconds, parts.start + parts.load + parts.statement)} | |")


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=int, nargs="+", metavar="SHAPE", help="run only these shapes, counted from 1")
    chosen = parser.parse_args(argv).only
    compileall.compile_dir(knnsql.__path__[0], quiet=1)  # as pip does
    for shape in [SHAPES[number - 1] for number in chosen] if chosen else SHAPES:
        jobs = [job for job in JOBS if not shape.jobs or job.name in shape.jobs]
        runs = 5 if shape.rows < 10_000 else 2
        print(f"\n| {shape.name} | SQL | Python | command line | service |\n|---|--:|--:|--:|--:|")
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            prepare(shape)
            shutil.copy("main.duckdb", "served.duckdb")
            found, parts = in_process(jobs, shape.rows, runs)
            through_commands(jobs, found, parts, runs)
            through_service(jobs, found, shape.rows, runs)
            for name, (cells, _) in found.items():
                print(f"| {name} | {' | '.join(cells)} |", flush=True)
            if not shape.jobs:
                without_sql(found, parts, runs)
            print(f"\n{parts}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.stderr)
