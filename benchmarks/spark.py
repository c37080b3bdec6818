"""knn_classify in a local Spark session: checked against DuckDB row by row, and timed beside Spark's NEAREST join.

The join measures every pair, so it gets only the first rows, and a time limit. Each time is that of a query from
Parquet to Parquet, in a warm session. knnsql's includes the broadcast and building the index, and not the fit.
"""

import argparse
import logging
import os
import sys
import tempfile
import threading

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession
from speed import machine
from timing import timed, versions

import knnsql
import knnsql.spark

# Uniform numbers from hashes, so that every run has the same rows.
ROWS = """
SELECT i AS id, 20 + hash(i, 1) / 2 ** 64 * 50 AS true_age, 10 + hash(i, 2) / 2 ** 64 * 90 AS true_income,
    CASE WHEN hash(i, 3) % 50 > 0 THEN true_age END AS age,
    CASE WHEN hash(i, 4) % 20 > 0 THEN true_income END AS income,
    ['own', 'rent', 'family', NULL][(hash(i, 5) % 4 + 1)::INTEGER] AS housing,
    if(true_age + true_income - if(housing = 'rent', 25, 0) + hash(i, 6) % 30 < 95, 'Yes', 'No') AS overdue
FROM range($start, $stop) t(i)
"""
MIXED = {"features": ["age", "income", "housing"], "missing": "impute"}
MODELS = {
    "two numbers with gaps": {"features": ["age", "income"], "scale": "none", "missing": "null"},
    "a category, and gaps filled": MIXED,
    "a learned distance": MIXED | {"metric": "learned"},
}
# With two classes, three neighbours cannot tie in the vote.
NEAREST = """
SELECT a.id, mode(b.overdue) AS verdict
FROM (SELECT * FROM applicants WHERE id < {rows} AND age + income IS NOT NULL) a
JOIN (SELECT * FROM borrowers WHERE age + income IS NOT NULL) b
    EXACT NEAREST 3 BY DISTANCE (a.age - b.age) * (a.age - b.age) + (a.income - b.income) * (a.income - b.income)
GROUP BY a.id
"""


def local_session(folder):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.master": "local[*]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.log.level": "ERROR",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": os.process_cpu_count(),
        "spark.sql.warehouse.dir": f"{folder}/warehouse",
    }
    return SparkSession.builder.config(map=settings).getOrCreate()


class Race:
    def __init__(self, spark, con, folder, rows, examples):
        self.spark, self.con, self.rows, self.output = spark, con, rows, f"{folder}/output"
        for name, start, stop in (("applicants", 0, rows), ("borrowers", rows, rows + examples)):
            con.execute(f"CREATE TABLE {name} AS {ROWS}", {"start": start, "stop": stop})
            # Rows are dealt out to a file for each core, so that the first rows also keep every core busy.
            con.execute(f"""COPY (SELECT id, age, income, housing, overdue, id % {os.process_cpu_count()} AS part
                FROM {name}) TO '{folder}/{name}' (FORMAT parquet, PARTITION_BY part)""")
            spark.read.parquet(f"{folder}/{name}").createOrReplaceTempView(name)

    def write(self, query):
        self.spark.sql(query).write.parquet(self.output, mode="overwrite")

    def register_and_write(self, query):
        knnsql.spark.register(self.spark, self.con)
        self.write(query)

    def check(self, condition):
        """Spark's output must have the rows of `expected` that meet the condition, and no others."""
        found, expected = f"FROM '{self.output}/*.parquet'", f"FROM expected WHERE {condition}"
        [(wrong,)] = self.con.sql(f"""SELECT count(*)
            FROM (({found} EXCEPT ALL {expected}) UNION ALL ({expected} EXCEPT ALL {found}))""").fetchall()
        assert not wrong, f"{wrong:,} rows are in only one of Spark's and DuckDB's answers"

    def ours(self, options):
        knnsql.fit(self.con, "risk", "borrowers", label="overdue", replace=True, **options)
        query = f"SELECT id, knn_classify({', '.join(options['features'])}, 3) AS verdict FROM applicants"
        self.register_and_write(f"{query} WHERE id < 50000")  # starts the workers and loads the kernels
        seconds, _ = timed(self.register_and_write, query)
        own_seconds, _ = timed(self.con.execute, f"CREATE OR REPLACE TABLE expected AS {query}")
        self.check("true")
        [(nulls,)] = self.con.sql("SELECT count(*) - count(verdict) FROM expected").fetchall()
        return (
            f"{seconds:.2f} s for {self.rows:,} rows, or {self.rows / seconds:,.0f} rows/s; the same answers as DuckDB "
            f"({own_seconds:.2f} s, in memory), of which {nulls:,} are NULL"
        )

    def nearest(self, rows, limit):
        """Call it after `ours` on the two raw numbers, whose answers it must give."""
        self.write(NEAREST.format(rows=4))
        timer = threading.Timer(limit, self.spark.sparkContext.cancelAllJobs)
        timer.start()
        try:
            seconds, _ = timed(self.write, NEAREST.format(rows=rows))
        except Py4JJavaError as error:
            if "cancel" not in str(error):
                raise
            return f"stopped after {limit:g} s on {rows:,} rows, so under {rows / limit:,.0f} rows/s"
        finally:
            timer.cancel()
        self.check(f"id < {rows} AND verdict IS NOT NULL")
        return f"{seconds:.2f} s for only {rows:,} rows, or {rows / seconds:,.0f} rows/s; the same answers"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--examples", type=int, default=20_000)
    parser.add_argument("--join-rows", type=int, default=1_000, help="How many rows the NEAREST join gets.")
    parser.add_argument("--join-seconds", type=float, default=40, help="When to stop the NEAREST join.")
    given = parser.parse_args()
    logging.getLogger("knnsql").setLevel(logging.ERROR)
    print(machine(), versions("pyspark"), f"{given.examples:,} examples, k = 3", sep="\n")
    with tempfile.TemporaryDirectory() as folder, local_session(folder) as spark, knnsql.connect() as con:
        race = Race(spark, con, folder, given.rows, given.examples)
        for number, (name, options) in enumerate(MODELS.items()):
            print(f"knn_classify, {name}: {race.ours(options)}", flush=True)
            if number == 0:
                joined = race.nearest(min(given.join_rows, given.rows), given.join_seconds)
                print(f"NEAREST join, {name}: {joined}", flush=True)


if __name__ == "__main__":
    main()
