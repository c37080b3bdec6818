"""The outputs of a folder: their types, reruns, orphans and locks."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_files import save
from scoring import save_parquet

import knnsql
from knnsql import Error, score
from knnsql.batch.locks import lock_output

pytestmark = pytest.mark.usefixtures("tiny_model")


def test_a_folders_outputs_share_their_types_as_inputs_arrive(con):
    save("in/a.csv", "x,code,rare\n1,7,\n2,8,\n")
    score(con, "in/", "out/")
    save("in/b.csv", "x,code,rare\n1.6,A,1\n2.6,B,2\n")
    score(con, "in/", "out/")
    assert pq.read_schema("out/a.parquet") == pq.read_schema("out/b.parquet")
    found = con.sql("SELECT x, code FROM 'out/*.parquet'").fetchall()
    assert found == [(1, "7"), (2, "8"), (1.6, "A"), (2.6, "B")]
    assert score(con, "in/", "out/")["skipped"] == 2


def test_rescore_redoes_an_output_in_another_zone_or_with_a_registered_metric(con):
    save("in/a.csv", "x\n1\n")
    score(con, "in/", "out/")
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    assert score(con, "in/", "out/", rescore=True)["written"] == 1
    knnsql.register_metric(con, "gap", lambda queries, examples: abs(queries - examples.T))
    knnsql.fit(con, "own", "train.csv", label="y", k=1, metric="gap")
    assert [score(con, "in/", "out/", model="own", rescore=True)["written"] for _ in range(2)] == [1, 1]


def test_stale_outputs_are_named(con, caplog):
    save("in/a.csv", "x\n1\n")
    score(con, "in/", "out/")
    os.rename("in/a.csv", "in/b.csv")
    score(con, "in/", "out/")
    assert "out/a.parquet" in caplog.text
    save("in/b.csv", "z\n1\n")
    with pytest.raises(Error, match=r"out/b\.parquet still holds"):
        score(con, "in/", "out/")


@pytest.mark.parametrize(("first", "second"), [("out/", "out/day=1/"), ("out/day=1/", "out/")])
def test_jobs_on_nested_folders_exclude_each_other(con, first, second):
    with lock_output(first, []), pytest.raises(Error, match="Another job"):
        score(con, save("a.csv", "x\n1\n"), second)


def test_a_part_with_no_rows_gets_an_empty_output(con):
    save_parquet("in/a.parquet", x=[1.0])
    save_parquet("in/b.parquet", x=pa.array([], pa.float64()))
    save("in/c.csv", "x\n")
    summary = score(con, "in/", "out/", proba=True, neighbors=True)
    assert (summary["written"], summary["rows"], len(summary["warnings"])) == (3, 1, 2)
    assert pq.read_schema("out/a.parquet") == pq.read_schema("out/b.parquet") == pq.read_schema("out/c.parquet")
    assert score(con, "in/", "out/", proba=True, neighbors=True)["skipped"] == 3
    assert score(con, "in/", "out.parquet")["rows"] == 1
