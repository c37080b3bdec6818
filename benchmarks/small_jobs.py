"""Where fixed costs rule: registration, and whole small processes beside scikit-learn."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile

import duckdb
import pyarrow.csv
import workloads
from timing import timings

import knnsql

SCIKIT_LEARN = """
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
examples, queries = pd.read_csv("examples.csv"), pd.read_csv("queries.csv")
model = make_pipeline(StandardScaler(), KNeighborsClassifier(5)).fit(examples[queries.columns], examples["label"])
print(*model.predict(queries), sep="\\n")
"""
PYTHON = """
import knnsql
con = knnsql.connect()
knnsql.fit(con, "m", "examples.csv", label="label")
print(*con.sql("SELECT prediction FROM knn_predict('queries.csv')").fetchall(), sep="\\n")
"""
COMMAND = ["-m", "knnsql", "query", "--train", "examples.csv", "--label", "label", "--table", "queries=queries.csv"]
COMMAND += ["--format", "csv", "SELECT knn_classify(f0, f1, f2, f3, 5) FROM queries"]


def median_seconds(function, runs):
    return statistics.median(timings(function, runs))


def show(name, seconds):
    print(f"| {name} | {f'{seconds:.2f} s' if seconds > 0.1 else f'{seconds * 1000:.1f} ms'} |", flush=True)


def processes(data, runs):
    compileall.compile_dir(knnsql.__path__[0], quiet=1)  # as pip does, and has done for the peers
    with tempfile.TemporaryDirectory() as folder:
        for name in ("examples", "queries"):
            pyarrow.csv.write_csv(getattr(data, name), f"{folder}/{name}.csv")

        def run(*arguments):
            command = [sys.executable, *arguments]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)

        show(
            "10,000 × 4 and 1,000 queries from CSV: a pandas and scikit-learn script",
            median_seconds(lambda: run("-c", SCIKIT_LEARN), runs),
        )
        show("the same with knnsql in Python", median_seconds(lambda: run("-c", PYTHON), runs))
        show("the same with `knnsql query`", median_seconds(lambda: run(*COMMAND), runs))
        show("`knnsql --help`", median_seconds(lambda: run("-m", "knnsql", "--help"), runs))


def registration():
    show("`knnsql.connect()`", median_seconds(lambda: knnsql.connect().close(), 9))
    show("`duckdb.connect()` alone", median_seconds(lambda: duckdb.connect().close(), 9))
    with knnsql.connect() as con:
        show("`knnsql.register` on a further cursor", median_seconds(lambda: knnsql.register(con.cursor()), 9))


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR")
    shrink = parser.parse_args(argv).shrink
    print("| job | median time |\n|---|--:|")
    registration()
    processes(workloads.Workload("", 10_000, 4, 1_000, workloads.clustered).data(shrink), 7)


if __name__ == "__main__":
    main(sys.argv[1:])
