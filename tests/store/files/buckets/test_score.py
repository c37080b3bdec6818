"""The batch job's promises, with inputs and outputs in a bucket."""

import json
from pathlib import Path

import numpy as np
import pytest
from scoring import nearest

import knnsql
from knnsql.batch import cluster

VALUES = np.random.default_rng(0).uniform(2, 4, 3000)


def test_an_input_that_is_uploaded_again_keeps_its_scores(con, bucket):
    text, key = "x\n1.5\n" + "2.5\n" * 20_000, {"Bucket": bucket.name, "Key": "in/a.csv"}
    bucket.put("in/a.csv", text)
    knnsql.score(con, f"{bucket.url}/in", f"{bucket.url}/out/")
    scores, etag = bucket.get("out/a.parquet"), bucket.client.head_object(**key)["ETag"]

    key["UploadId"] = bucket.client.create_multipart_upload(**key)["UploadId"]
    part = {"PartNumber": 1, "ETag": bucket.client.upload_part(**key, PartNumber=1, Body=text.encode())["ETag"]}
    assert bucket.client.complete_multipart_upload(**key, MultipartUpload={"Parts": [part]})["ETag"] != etag
    assert knnsql.score(con, f"{bucket.url}/in", f"{bucket.url}/out/")["skipped"] == 1
    assert bucket.get("out/a.parquet") == scores


@pytest.mark.slow
def test_a_rerun_does_only_what_is_missing(con, bucket):
    def statuses():
        report = knnsql.score(con, f"{bucket.url}/in", f"{bucket.url}/out/", summary=f"{bucket.url}/run.json")
        assert json.loads(bucket.get("run.json")) == report
        return [each["status"] for each in report["outputs"]], report["warnings"]

    for day in (1, 2, 3):
        bucket.put(f"in/day={day}/a.csv", "x\n1.5\n" + "2.5\n" * 20_000)
    bucket.put("out/day=1/.a.parquet.0123456789abcdef.partial", "left by a killed job")
    assert statuses() == (["written"] * 3, [])
    assert bucket.keys()[3:] == [*(f"out/day={day}/a.parquet" for day in (1, 2, 3)), "run.json"]

    bucket.put("in/day=1/a.csv", "x\n3.5\n" + "2.5\n" * 20_000)  # The same size and the same end.
    bucket.client.delete_object(Bucket=bucket.name, Key="out/day=3/a.parquet")
    assert statuses() == (["written", "skipped", "written"], [])
    assert bucket.column("out/day=1/a.parquet")[:2] == ["b", "a"]

    bucket.client.delete_object(Bucket=bucket.name, Key="in/day=3/a.csv")
    done, [warning] = statuses()
    assert done == ["skipped"] * 2 and "out/day=3/a.parquet" in warning


@pytest.mark.slow
def test_local_files_tables_and_objects_mix(con, bucket):
    url = bucket.put("a.parquet", x=VALUES)
    Path("b.csv").write_text("x\n1.5\n")
    knnsql.score(con, [url, "b.csv"], f"{bucket.url}/both.parquet")
    assert bucket.column("both.parquet") == nearest([*VALUES, 1.5])
    knnsql.score(con, url, "out/")
    assert con.sql("SELECT count(*) FROM 'out/a.parquet'").fetchall() == [(3000,)]
    knnsql.score(con, "SELECT 3.5 AS x", f"{bucket.url}/query.parquet")
    assert bucket.column("query.parquet") == ["b"]
    assert bucket.keys() == ["a.parquet", "both.parquet", "query.parquet"]


def test_what_is_not_the_jobs_own_is_kept(con, bucket):
    url = bucket.put("in/a.parquet", x=[1.5])
    bucket.put("out/a.parquet", x=[9.5])
    for inputs, output, words in [
        (url, url, "is an input"),
        (f"{bucket.url}/in", f"{bucket.url}/in/scores/", "inside the input folder"),
        (url, f"{bucket.url}/out", "was not written by knnsql score"),
        ([url, "train.csv"], "out/", "all local, or all in one bucket"),
    ]:
        with pytest.raises(knnsql.Error, match=words):
            knnsql.score(con, inputs, output)
    assert (bucket.column("in/a.parquet", "x"), bucket.column("out/a.parquet", "x")) == ([1.5], [9.5])


@pytest.mark.slow
def test_dask_on_whole_files_and_on_chunks(con, bucket, monkeypatch):
    monkeypatch.setattr(cluster, "CHUNK_ROWS", 1000)
    for name in "ab":
        bucket.put(f"in/{name}.parquet", x=VALUES)
    with cluster._local_cluster(2) as local:
        knnsql.score(con, f"{bucket.url}/in", f"{bucket.url}/out", cluster=local.scheduler_address)
        knnsql.score(con, f"{bucket.url}/in/a.parquet", f"{bucket.url}/one.parquet", cluster=local.scheduler_address)
    outputs = ["one.parquet", "out/a.parquet", "out/b.parquet"]
    assert bucket.keys() == ["in/a.parquet", "in/b.parquet", *outputs]
    assert all(bucket.column(key) == nearest(VALUES) for key in outputs)
