"""How time and peak memory grow with the examples and with the queries. Each size runs in a process of its own."""

import argparse
import subprocess
import sys
import time

import knnsql

JOB = """
__file__ = "job.py"  # or DuckDB takes this for a prompt, and prints progress bars
import resource, time, knnsql
con = knnsql.connect()
columns = ", ".join(f"hash(range, {{j}}) % 20 + 3 * random() * random() AS f{{j}}" for j in range(4))
def job(n, m):
    con.execute(f"CREATE OR REPLACE TABLE examples AS SELECT {{columns}}, (range % 3)::INT AS label FROM range({{n}})")
    began = time.perf_counter()
    con.execute("CALL knn_fit('m', 'examples', label := 'label', replace := true)").fetchall()
    con.execute(f"SELECT sum(knn_classify(f0, f1, f2, f3, 5)) FROM (SELECT {{columns}} FROM range({{m}}))").fetchall()
    return time.perf_counter() - began
job(100_000, 100_000)
print(job({n}, {m}), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""

SHOPS = """
CREATE OR REPLACE TABLE shops AS
SELECT random() AS x, random() AS y, hash(range) % 5 AS floor, range % 20 AS brand, 'street ' || range // 4 AS street,
    if(random() < 0.8, random(), NULL) AS a, if(random() < 0.8, random(), NULL) AS b, random() < 0.5 AS flag
FROM range($rows)
"""
# For each job, the options of its model, if it has one, and its query.
TIED_JOBS = {
    "a category with four rows to a value": ({"features": ["x", "street"]}, "FROM knn_predict('shops')"),
    "gaps beside a boolean": (None, "FROM knn_impute('SELECT a, b, flag FROM shops')"),
    "the nearest of another brand": (
        None,
        "FROM knn_join('shops', 'shops', features := ['x', 'y'], id := 'brand', exclude_self := true)",
    ),
    "the first of many duplicates": ({"features": ["floor"], "ties": "first"}, "FROM knn_cross_predict()"),
    "the median of many duplicates": ({"features": ["floor"], "average": "median"}, "FROM knn_cross_predict()"),
    "the first that share no category": ({"features": ["street"], "ties": "first"}, "FROM knn_cross_predict()"),
    "the median that share no category": ({"features": ["street"], "average": "median"}, "FROM knn_cross_predict()"),
}


def processor_seconds(rows, options, query):
    with knnsql.connect() as con:
        con.execute(SHOPS, {"rows": rows})
        began = time.process_time()
        if options:
            knnsql.fit(con, "m", "shops", label="y", **options)
        con.sql(query).to_arrow_table()
        return time.process_time() - began


def tied_jobs(rows):
    print(f"\n| job | {rows:,} rows | {10 * rows:,} rows | ratio |\n|---|--:|--:|--:|")
    for name, job in TIED_JOBS.items():
        small, large = (min(processor_seconds(size, *job) for _ in range(2)) for size in (rows, 10 * rows))
        print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.0f} |", flush=True)


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR")
    shrink = parser.parse_args(argv).shrink
    print("| examples × 4 | queries | fit and query | peak memory of the process |\n|--:|--:|--:|--:|")
    for n, m in [(10**6, 300_000), (10**7, 3 * 10**6), (10**6, 3 * 10**7)]:
        command = [sys.executable, "-c", JOB.format(n=n // shrink, m=m // shrink)]
        seconds, peak = min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(2))
        print(f"| {n // shrink:,} | {m // shrink:,} | {seconds:.2f} s | {peak:,.0f} MB |", flush=True)
    tied_jobs(max(100, 50_000 // shrink))


if __name__ == "__main__":
    main(sys.argv[1:])
