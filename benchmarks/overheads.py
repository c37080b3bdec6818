"""What surrounds the search: threads and the GIL, single rows, inserts, and the fixed cost of a fit."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from interfaces import best
from service import serving

import knnsql

ONE_ROW = "SELECT knn_classify(0.1, 0.2, 0.3, 5)"
COLUMNS = "random() AS a, random() AS b, random() AS c"


def fitted(con, rows):
    con.execute(f"CREATE OR REPLACE TABLE ex AS SELECT {COLUMNS}, range % 2 AS y FROM range({rows})")
    con.execute("CALL knn_fit('m', 'ex', label := 'y', replace := true)").fetchall()
    return con


def median_ms(function, runs, before=lambda: None):
    return 1000 * statistics.median([before(), best(function, 1)][1] for _ in range(runs))


def threads(_):
    print("| ns a row, 3M queries | 1 thread | 2 threads | 8 threads |\n|---|--:|--:|--:|")
    with knnsql.connect() as con:
        con.execute(f"CREATE TABLE q AS SELECT {COLUMNS} FROM range(3000000)")
        con.create_function("nothing", lambda a, b, c: a, ["DOUBLE"] * 3, "DOUBLE", type="arrow")
        ours = "knn_classify(a, b, c, 5)"
        for name, rows, call in [
            ("a UDF that does nothing", 30, "nothing(a, b, c)"),
            ("30 × 3", 30, ours),
            ("1M × 3", 10**6, ours),
        ]:
            fitted(con, rows)
            cells = []
            for count in (1, 2, 8):
                con.execute(f"SET threads = {count}")
                cells.append(best(lambda call=call: con.execute(f"SELECT sum({call}) FROM q").fetchall(), 3) / 3e-3)
            print(f"| {name} | {' | '.join(f'{cell:.0f}' for cell in cells)} |", flush=True)


def inserts(rounds):
    with knnsql.connect() as con:
        con.execute(f"CREATE TABLE q AS SELECT {COLUMNS} FROM range(1000000)")

        def one_row():
            con.execute(ONE_ROW).fetchall()

        def large():
            con.execute("SELECT sum(knn_classify(a, b, c, 5)) FROM q").fetchall()

        fresh = min(fitted(con, 10**6) and best(large, 1) for _ in range(3))
        without = median_ms(one_row, 100)
        after = [
            median_ms(one_row, rounds // 10, lambda: con.execute(f"INSERT INTO ex SELECT {COLUMNS}, 1"))
            for _ in range(10)
        ]
        print(
            f"One row on 1M × 3: {without:.1f} ms. After an INSERT: {after[0]:.1f} ms in the first tenth of {rounds:,} "
            f"rounds, and {after[-1]:.1f} ms in the last. "
            f"1M queries then: {best(large, 1):.2f} s; after a fit: {fresh:.2f} s."
        )


def fixed(_):
    seconds = []
    for _ in range(20):
        with knnsql.connect() as con:
            con.execute(f"CREATE TABLE ex AS SELECT {COLUMNS}, range % 2 AS y FROM range(5000)")
            began = time.perf_counter()
            con.execute("CALL knn_fit('m', 'ex', label := 'y')").fetchall()
            con.execute(ONE_ROW).fetchall()
            seconds.append(
                (time.perf_counter() - began, median_ms(lambda con=con: con.execute(ONE_ROW).fetchall(), 10))
            )
    first, warm = map(statistics.median, zip(*seconds, strict=True))
    print(f"A fit and its first query on 5,000 × 3: {first * 1000:.1f} ms. One more row: {warm:.1f} ms.")


def service(_):
    for rows in (1000, 10**6):
        with tempfile.TemporaryDirectory() as folder:
            fitted(knnsql.connect(path := Path(folder, "served.duckdb")), rows).close()
            with serving(path, "--write") as (_, connect), connect() as client, client.cursor() as cursor:
                ms = median_ms(lambda: cursor.execute(ONE_ROW).fetchall(), 300)
        print(f"One row through a service with --write, on {rows:,} examples: {ms:.1f} ms.")


def main(argv):
    parts = {part.__name__: part for part in (threads, inserts, fixed, service)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=10_000, help="how many times to insert a row and ask for one")
    options = parser.parse_args(argv)
    for name in options.only:
        parts[name](options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
