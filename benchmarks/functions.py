"""Each SQL function beside knn_classify, fit included, and DuckDB's own NEAREST join."""

import argparse
import sys
from dataclasses import replace

import pyarrow as pa
import workloads
from speed import loaded, through_sql
from timing import timed

STATEMENTS = {
    "`knn_classify`": "SELECT knn_classify(f0, f1, f2, f3, 5) FROM queries",
    "the row form": "SELECT knn_classify(queries, 5) FROM queries",
    "text labels": "SELECT knn_classify(f0, f1, f2, f3, 5) FROM queries",
    "`knn_regress`": "SELECT knn_regress(f0, f1, f2, f3, 5) FROM queries",
    "`knn_proba`": "SELECT knn_proba(f0, f1, f2, f3, 5) FROM queries",
    "`knn_predict`": "FROM knn_predict('queries')",
    "`knn_neighbors`": "FROM knn_neighbors('queries')",
    "`knn_explain`": "SELECT knn_explain(f0, f1, f2, f3, 5) FROM queries",
}


def fetch_seconds(data, result):
    """What DuckDB takes to hand over a result of that size from a table."""
    with loaded(data) as con:
        con.from_arrow(result).create("result")
        return min(timed(lambda: con.sql("FROM result").to_arrow_table())[0] for _ in range(3))


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR")
    shrink = parser.parse_args(argv).shrink
    workload = workloads.Workload("clustered", 1_000_000, 4, 300_000, workloads.clustered)
    data, base = workload.data(shrink), None
    words = pa.array(["declined after review", "approved at once"]).take(data.examples["label"])
    worded = replace(data, examples=data.examples.drop_columns("label").append_column("label", words))
    print("| 1M × 4, 300k queries | time | against `knn_classify` | fetching that output alone |\n|---|--:|--:|--:|")
    for name, select in STATEMENTS.items():
        runs = [through_sql(workload, worded if name == "text labels" else data, select) for _ in range(4)]
        seconds = min(seconds for seconds, _ in runs)
        base = base or seconds
        print(
            f"| {name} | {seconds:.3f} s | {seconds / base:.2f}× | {fetch_seconds(data, runs[0][1]):.3f} s |",
            flush=True,
        )

    with loaded(data) as con:
        zeros = pa.array([0.0] * 2048)
        con.create_function("nothing", lambda *lists: zeros[: len(lists[0])], None, "DOUBLE", type="arrow")
        wide = "[random()::FLOAT FOR _ IN range(128)]"
        con.execute("CREATE TABLE pairs AS SELECT [f0, f1, f2, f3] AS a, [f1, f0, f3, f2] AS b FROM examples")
        con.execute(f"CREATE TABLE wide AS SELECT {wide} AS a, {wide} AS b FROM queries")
        for table, name in [("pairs", "4 DOUBLEs"), ("wide", "128 FLOATs")]:
            ours, theirs, floor = (
                min(
                    timed(lambda sql=f"SELECT sum({call}(a, b)) FROM {table}": con.sql(sql).fetchall())[0]
                    for _ in range(3)
                )
                for call in ("knn_distance", "list_distance", "nothing")
            )
            print(
                f"\nLists of {name}: knn_distance {ours:.3f} s, list_distance {theirs:.3f} s, no-op UDF {floor:.3f} s"
            )

    small = workloads.Workload("continuous", 100_000, 2, 1_000, workloads.continuous, options={"scale": "none"})
    data = small.data(shrink)
    join = """
        SELECT mode(label) FROM (SELECT *, rowid AS n FROM queries) q
        JOIN examples e EXACT NEAREST 5 BY DISTANCE (q.f0 - e.f0) ** 2 + (q.f1 - e.f1) ** 2 GROUP BY n"""
    with loaded(data) as con:
        theirs = timed(lambda: con.sql(join).fetchall())[0]
    ours = min(through_sql(small, data)[0] for _ in range(4))
    print(f"\n100k × 2, 1,000 queries: DuckDB's NEAREST join {theirs:.2f} s, knnsql {ours:.3f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
