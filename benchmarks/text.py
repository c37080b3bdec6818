"""Search by text: its accuracy, its speed beside TfidfVectorizer with sparse-dot-topn, and its memory.

The folder holds the public data sets that docs/performance.md lists under "Text", as Parquet files.

    accuracy  how often the first match is right on names and on products, and the class on support requests
    race      the nearest 3 names for misspelt ones, with the build included
    growth    time and peak memory of `knnsql join`, for as many misspelt names as there are names
"""

import argparse
import logging
import os
import random
import string
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from batch import measure
from neighbors import through_sql
from sklearn.feature_extraction.text import TfidfVectorizer
from sparse_dot_topn import sp_matmul_topn
from speed import machine
from timing import timed, versions

import knnsql
from knnsql.store.quoting import sql

K = 3


def accuracy(options):
    with knnsql.connect() as con:
        for name in ("names_reference", "names_queries", "abt", "buy", "banking77_train", "banking77_test"):
            con.read_parquet(str(options.data / f"{name}.parquet")).create(name)

        def share(query):
            return np.mean([bool(is_right) for (is_right,) in con.execute(query).fetchall()])

        def names(task):
            con.execute(sql(t"CREATE OR REPLACE TABLE q AS FROM names_queries WHERE task = {task}"))
            con.execute(sql(t"CREATE OR REPLACE TABLE r AS FROM names_reference WHERE task = {task}"))
            return share("SELECT match_id = neighbor_id FROM knn_join('q', 'r', features := ['title'])")

        def products(one_to_one):
            return share(
                sql(t"""SELECT product_id = neighbor_product_id
                        FROM knn_join('abt', 'buy', features := ['title'], one_to_one := {one_to_one})""")
            )

        tasks = [task for (task,) in con.execute("SELECT DISTINCT task FROM names_queries").fetchall()]
        print("| job | right |\n|---|--:|")
        print(f"| Names, the mean of {len(tasks)} tasks | {np.mean(list(map(names, tasks))):.1%} |")
        print(f"| Abt against Buy, by title | {products(False):.1%} |")
        print(f"| The same, one to one | {products(True):.1%} |")
        con.execute("CALL knn_fit('bank', 'banking77_train', label := 'category', features := ['text'])")
        right = share("SELECT prediction = category FROM knn_predict('banking77_test')")
        print(f"| Banking77 | {right:.1%} |")


def reference_names(folder):
    return pq.read_table(folder / "names_reference.parquet")["title"].to_pylist()


def misspelt(name, rng):
    """With one character left out, added, replaced or exchanged with the next."""
    at, letter = rng.randrange(len(name)), rng.choice(string.ascii_lowercase)
    pair = name[at : at + 2]
    return name[:at] + rng.choice([pair[1:], letter + pair, letter + pair[1:], pair[::-1]]) + name[at + 2 :]


def queries_for(names, count, rng):
    meant = rng.choices(names, k=count)
    return pa.table({"name": [misspelt(name, rng) for name in meant], "meant": meant})


def peer(names, queries):
    """Each query's nearest names, the nearest first, as a sparse matrix."""
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32)
    by_term = vectorizer.fit_transform(names).T.tocsr()
    return sp_matmul_topn(vectorizer.transform(queries), by_term, K, sort=True, n_threads=os.process_cpu_count())


def race(options):
    names = reference_names(options.data)[: options.names]
    queries = queries_for(names, options.queries, random.Random(0))
    join = sql(t"SELECT rank, neighbor_name = meant AS is_right FROM knn_join('q', 'e', ['name'], k := {K})")
    run = through_sql(join, q=queries, e=pa.table({"name": names}))
    run()  # so that the compile cache is warm
    best = [np.inf, np.inf]
    for _ in range(options.rounds):
        (seconds, ours), (peer_seconds, theirs) = run(), timed(peer, names, queries["name"].to_pylist())
        best = np.minimum(best, [seconds, peer_seconds])
    right = sum(row["is_right"] for row in ours.to_pylist() if row["rank"] == 1)
    peer_right = sum(
        start < stop and names[theirs.indices[start]] == meant
        for start, stop, meant in zip(theirs.indptr[:-1], theirs.indptr[1:], queries["meant"].to_pylist(), strict=True)
    )
    print("| job | knnsql | `TfidfVectorizer` and sparse-dot-topn | speed-up | first is right |\n|---|--:|--:|--:|---|")
    print(
        f"| the nearest {K} of {len(names):,} names for {len(queries):,} | {best[0]:.2f} s | {best[1]:.2f} s "
        f"| {best[1] / best[0]:.1f}× | {right / len(queries):.1%} against {peer_right / len(queries):.1%} |"
    )


def growth(options):
    rng, words = random.Random(0), " ".join(reference_names(options.data)).split()
    print("| names on each side | the whole command | peak memory | first is right |\n|--:|--:|--:|--:|")
    for count in options.rows:
        names = [" ".join(rng.choices(words, k=rng.randint(2, 4))) for _ in range(count)]
        with tempfile.TemporaryDirectory() as folder:
            queries, examples, joined = (f"{folder}/{name}.parquet" for name in ("queries", "examples", "joined"))
            pq.write_table(queries_for(names, count, rng), queries)
            pq.write_table(pa.table({"name": names}), examples)
            seconds, peak = measure(sys.executable, "-m", "knnsql", "join", queries, examples, "-o", joined)
            rows = pq.read_table(joined)
        right = np.mean(rows["meant"].to_numpy() == rows["neighbor_name"].to_numpy())
        print(f"| {count:,} | {seconds:.1f} s | {peak:,.0f} MB | {right:.1%} |", flush=True)


PARTS = {part.__name__: part for part in (accuracy, race, growth)}


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--names", type=int, metavar="N", help="race on only the first N names")
    parser.add_argument("--queries", type=int, default=40_000, metavar="N", help="the race's misspelt names")
    parser.add_argument("--rounds", type=int, default=3, help="of the race")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000], metavar="N", help="growth's sizes")
    options = parser.parse_args(argv)
    logging.getLogger("knnsql").setLevel("ERROR")
    print(f"{machine()}, {versions('scikit-learn', 'sparse-dot-topn')}")
    for name in options.parts:
        print()
        PARTS[name](options)


if __name__ == "__main__":
    main(sys.argv[1:])
