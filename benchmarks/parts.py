"""The parts that a job cannot do without, each timed alone.

Some are DuckDB's. Loading, building, searching and voting are knnsql's own, with nothing around them: they show what
an interface adds, and speed.py shows how good they are.
"""

import functools
import subprocess
import sys
import time

import duckdb
import numpy as np
from knnsql.model.predictor import Predictor

from knnsql import api
from knnsql.model.model import Model
from knnsql.search.index import Index
from knnsql.search.kernels import preload_jit

LIBRARIES = "import duckdb, numpy, pyarrow.compute, typer; duckdb.connect('main.duckdb', read_only=True)"
NUMBA = """
import sys, time, numpy as np
from knnsql.search import index, kernels, space
from knnsql import parallel
began = time.perf_counter()
kernels.JIT_THRESHOLD["cold"] = 0
list(index.Index(space.space_of(np.eye(4), categories=np.arange(4) == 3)).search(np.eye(4), 1, parallel.Workers()))
print(time.perf_counter() - began)
"""


def best(function, runs, before=lambda: None):
    times = []
    for _ in range(runs):
        before()
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


def process(*arguments, **settings):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, **settings).stdout


class Parts:
    """Of the default model on a connection, whose tables are `examples` and `queries`. All are seconds."""

    def __init__(self, con):
        self.con, model, workers = con, api.snapshot(con), api.session_of(con).workers()
        self.predictor, self.workers = model.predictor, workers
        self.queries, _ = self.predictor.queries(model.matrix(con.table("queries").to_arrow_table()))
        preload_jit(1 << 30)  # as a process that has been at work for a while has
        self.search(5)

        def load():
            rows = con.sql("SELECT *, hash(*COLUMNS(*)) FROM examples").to_arrow_table()
            Model.load(model.definition, [rows], len(rows), model.types, None, workers)

        def build():
            fresh = Predictor(model.encoding, model.options, model.examples, None, workers)
            Index(fresh.index.space).prepare(len(self.queries), workers)

        con.create_function("nothing", lambda *columns: columns[0], None, "BIGINT", type="arrow")
        con.execute("CREATE TABLE committed (n INTEGER)")
        # Any statement reads the definition, hashes the examples, and binds a UDF to the queries' columns.
        reads = ["FROM knn_models", "SELECT sum(hash(*COLUMNS(*))) FROM examples", "FROM examples LIMIT 0"]
        reads += ["SELECT nothing(age, q) FROM (FROM queries LIMIT 1) q"]
        self.call = best(lambda: con.sql("SELECT nothing(1)").fetchall(), 5)
        self.statement = self.call + best(lambda: [con.execute(sql).fetchall() for sql in reads], 5)
        self.udf = self.sql("SELECT nothing(age, queries) FROM queries")
        self.commit = best(lambda: con.execute("INSERT INTO committed SELECT nothing(1)"), 5)
        self.load, self.build = best(load, 3), best(build, 3)
        self.start = best(lambda: process("-c", LIBRARIES), 5)
        self.opening = best(lambda: duckdb.connect().close(), 5)
        self.numba = min(float(process("-c", NUMBA)) for _ in range(2))
        self.first_search = self.build + self.numba * (len(self.queries) > 1_000)

    @functools.cache  # noqa: B019 (there is one for each size)
    def search(self, k):
        return best(lambda: self.predictor.search(self.queries, k, lambda *_: None, self.workers), 3)

    @functools.cache  # noqa: B019
    def vote(self, k):
        """One vote for each query, shared among the threads."""
        some = self.queries[:4096]
        [found, *_] = self.predictor.search(some, k, lambda _, found: found, self.workers)
        [(rows, voters), *_] = self.predictor.ballots("classify").voters(found)
        seconds = best(lambda: self.predictor.tally("classify", voters, np.array([k])), 5)
        return seconds / (rows.stop - rows.start) * len(self.queries) / self.workers.threads

    def sql(self, select):
        return best(lambda: self.con.sql(select).to_arrow_table(), 3)

    def passing(self, result):
        """A result into DuckDB as Arrow, as a UDF gives it, and out again."""
        return best(lambda: self.con.from_arrow(result).to_arrow_table(), 3)

    @staticmethod
    def writing(path):
        with duckdb.connect() as con:
            con.execute(f"CREATE TABLE rows AS FROM '{path}'")
            return best(lambda: con.execute("COPY rows TO 'copy.parquet'"), 2)

    @staticmethod
    def reading(path):
        """A CSV file into a stored table, with its types taken from every line."""
        with duckdb.connect("copy.duckdb") as con:
            return best(lambda: con.execute(f"CREATE OR REPLACE TABLE t AS FROM read_csv('{path}', sample_size=-1)"), 2)

    def __str__(self):
        names = ["call", "statement", "udf", "commit", "load", "build", "opening", "numba", "start"]
        parts = {name: getattr(self, name) for name in names} | {"search": self.search(5), "vote": self.vote(6)}
        return "Parts, in ms: " + ", ".join(f"{name} {seconds * 1000:.1f}" for name, seconds in parts.items())
