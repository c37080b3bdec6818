"""How time and peak memory grow with the examples and with the queries. Each size runs in a process of its own."""

import argparse
import subprocess
import sys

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


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR")
    shrink = parser.parse_args(argv).shrink
    print("| examples × 4 | queries | fit and query | peak memory of the process |\n|--:|--:|--:|--:|")
    for n, m in [(10**6, 300_000), (10**7, 3 * 10**6), (10**6, 3 * 10**7)]:
        command = [sys.executable, "-c", JOB.format(n=n // shrink, m=m // shrink)]
        seconds, peak = min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(2))
        print(f"| {n // shrink:,} | {m // shrink:,} | {seconds:.2f} s | {peak:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
