"""The README's job and one use of each extra, for an installed knnsql. Run it in a folder that has a copy of data/."""

import subprocess
import sys

import knnsql

TRAIN = ["--train", "data/borrowers.csv", "--label", "overdue"]


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "knnsql", *arguments], check=True, stdout=subprocess.PIPE).stdout


def core():
    assert "site-packages" in knnsql.__file__
    query = "SELECT knn_classify(age, income, 3) FROM applicants"
    printed = command("query", *TRAIN, "--table", "applicants=data/applicants.csv", query, "--format", "csv")
    assert printed.splitlines()[1:4] == [b"Yes", b"Yes", b"No"]
    # Large enough for the compiled search. Each point's nearest is itself.
    with knnsql.connect() as con:
        con.execute("CREATE TABLE t AS SELECT range AS id, random() AS x, random() AS y FROM range(50000)")
        assert con.sql("SELECT count_if(id = neighbor_id) FROM knn_join('t', 't')").fetchall() == [(50000,)]
    assert "llvmlite" in sys.modules and "numba" not in sys.modules, "The wheel's own kernels did not serve."


def extras():
    import sqlalchemy

    import knnsql.service.flight.server
    from knnsql.sklearn import KNNClassifier

    command("report", *TRAIN, "-o", "report.html")
    command("score", "data/applicants.csv", *TRAIN, "-o", "scored.xlsx")
    command("score", "scored.xlsx", *TRAIN, "--prefix", "again_", "-o", "scored.parquet", "--cluster", "local")
    with sqlalchemy.create_engine("knnsql:///:memory:").connect() as con:
        assert con.exec_driver_sql("SELECT knn_distance([0, 0], [3, 4])").scalar() == 5
    assert KNNClassifier(k=1).fit([[0], [9]], ["a", "b"]).predict([[8]]).tolist() == ["b"]
    assert knnsql.service.flight.server.Server


if __name__ == "__main__":
    core()
    extras()
