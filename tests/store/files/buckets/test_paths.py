"""Reading and writing objects wherever a path is taken."""

import gzip
import io
import ntpath
import os
import sys
import types
from pathlib import Path

import duckdb
import fsspec
import openpyxl
import psycopg
import pytest
import xlsxwriter
from fsspec.implementations.memory import MemoryFileSystem
from programs import BORROWERS, run, serving
from scoring import EXAMPLES
from service.clients import dbapi

import knnsql
from knnsql.store import files
from knnsql.store.files import objects, outputs
from knnsql.store.files.outputs import write
from knnsql.store.files.overwrite_guard import protect_inputs


def rows(con, path, **reading):
    return con.sql(files.select(con, path, files.ReadOptions.of(reading))).fetchall()


def test_fit_and_a_table_function_see_the_latest_object(con, bucket):
    knnsql.fit(con, "remote", bucket.put("train.csv", EXAMPLES), label="y", k=1)
    for values, labels in ([1.5, 4.5], ["a", "b"]), ([4.5, 1.5], ["b", "a"]):
        url = bucket.put("new.parquet", x=values)
        found = con.sql(f"SELECT x, prediction FROM knn_predict('{url}', model := 'remote')").fetchall()
        assert found == list(zip(values, labels, strict=True))
    assert not con.filesystem_is_registered("s3")


def test_every_format_is_read(con, bucket):
    with xlsxwriter.Workbook(sheet := io.BytesIO()) as book:
        page = book.add_worksheet()
        page.write_row(0, 0, ["x", "y"])
        page.write_row(1, 0, [1, "é"])
    for key, content in {
        "a [1] é?.csv": "x,y\n1,é\n",
        "titled.csv": "Sales\n\nx,y\n1,é\n",
        "a.csv.gz": gzip.compress("x;y\n1;é\n".encode()),
        "a.json": '[{"x": 1, "y": "é"}]',
        "a.xlsx": sheet.getvalue(),
    }.items():
        assert rows(con, bucket.put(key, content)) == [(1, "é")], key
    assert rows(con, bucket.put("old.csv", "x,y\n1,é\n".encode("cp1252")), encoding="cp1252") == [(1, "é")]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.csv.gz", "a.jsonl"])
def test_many_threads_read_one_object(con, bucket, name):
    con.execute("SET threads = 8")
    options = "(ROW_GROUP_SIZE 2048, COMPRESSION uncompressed)" * (name == "a.parquet")
    con.execute(f"COPY (SELECT range AS x FROM range(50000)) TO '{name}' {options}")
    assert rows(con, bucket.put(name, Path(name).read_bytes())) == [(x,) for x in range(50_000)]


def test_folders_and_globs_follow_the_rules_of_local_ones(con, bucket, caplog):
    for day in (1, 2):
        bucket.put(f"in/day={day}/a.parquet", x=[day * 10])
    for key in ("in/", "in/day=1/", "in/_SUCCESS", "in/_temporary/a.csv", "in/notes.md", "inner/a.csv"):
        bucket.put(key, "" if key.endswith("/") else "x\n0\n")
    for path in ("in", "in/*", "in/**/*.parquet", "in/day=?"):
        assert rows(con, f"{bucket.url}/{path}") == [(10, 1), (20, 2)], path
    assert "notes.md" in caplog.text and "day=1'" not in caplog.text
    bucket.put("in/_delta_log/0.json", "{}")
    with pytest.raises(knnsql.Error, match="Delta table"):
        rows(con, f"{bucket.url}/in/day=1")


def test_odd_keys_are_read_as_on_a_disk(con, bucket):
    for x, key in enumerate(["run[1]/a.csv", "run1/a.csv", "in//a.csv", "in/b.csv", "z/a.csv", "z/y.csv/a.csv"]):
        bucket.put(key, f"x\n{x}\n")
    for marker in ("z", "z/y.csv"):
        bucket.put(marker, "")
    expected = {"run[1]/*.csv": [0], "run[12]/*.csv": [1], "in": [2, 3], "in/**/*.csv": [2, 3], "z": [4, 5]}
    for path, values in (expected | {"z/": [4, 5], "z/*.csv": [4, 5], "z*/a.csv": [4]}).items():
        assert rows(con, f"{bucket.url}/{path}") == [(x,) for x in values], path
    assert knnsql.score(con, f"{bucket.url}/in", "out/")["rows"] == 2


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_an_upload_is_whole_where_a_reopened_descriptor_shares_its_offset(bucket, monkeypatch, platform):
    def shared(path, *arguments, opened=open, **options):
        return opened(os.dup(int(path[8:])) if str(path).startswith("/dev/fd/") else path, *arguments, **options)

    monkeypatch.setattr("builtins.open", shared)
    monkeypatch.setattr(outputs, "sys", types.SimpleNamespace(platform=platform))
    with outputs.atomic_write(f"{bucket.url}/o.csv") as path, open(path, "wb") as file:
        file.write(b"n\n7\n")
    assert bucket.get("o.csv") == b"n\n7\n"
    assert bucket.client.head_object(Bucket=bucket.name, Key="o.csv")["ContentType"].startswith("text/csv")


def test_an_upload_of_the_wrong_size_is_an_error(con, bucket, monkeypatch):
    monkeypatch.setattr(objects._filesystem(bucket.url), "put_file", lambda *_, **__: bucket.put("o.csv", ""))
    with pytest.raises(knnsql.Error, match="has 0 bytes after the upload of 4"):
        write(con.sql("SELECT 7 AS n"), f"{bucket.url}/o.csv")


def test_a_url_keeps_its_slashes_on_windows(monkeypatch):
    monkeypatch.setattr(outputs, "os", types.SimpleNamespace(path=ntpath, urandom=bytes))
    assert outputs.partial_beside("s3://box/out/a.csv") == f"s3://box/out/.a.csv.{'0' * 16}.partial"


def test_every_format_is_written(con, bucket):
    for name in ("o.parquet", "o.csv", "o.jsonl", "o.xlsx"):
        assert write(con.sql("SELECT 7 AS n"), f"{bucket.url}/{name}") == 1
    assert (bucket.column("o.parquet", "n"), bucket.get("o.csv"), bucket.get("o.jsonl")) == (
        [7],
        b"n\n7\n",
        b'{"n":7}\n',
    )
    assert list(openpyxl.load_workbook(io.BytesIO(bucket.get("o.xlsx"))).active.values) == [("n",), (7,)]
    with pytest.raises(duckdb.Error, match="broken"):
        write(con.sql("SELECT if(range, error('broken'), 0) FROM range(2)"), f"{bucket.url}/o.csv")
    assert bucket.get("o.csv") == b"n\n7\n"


def test_sql_cannot_write_through_the_mount(con, bucket):
    files.prepare(con, url := bucket.put("in/a.csv", EXAMPLES))
    for target in (f"'knnsql+{url}'", f"'knnsql+{bucket.url}/in' (PARTITION_BY a, OVERWRITE)"):
        with pytest.raises(duckdb.Error, match="SQL cannot write to s3://"):
            con.execute(f"COPY (SELECT 1 AS a, 2 AS b) TO {target}")
    assert (bucket.keys(), bucket.get("in/a.csv")) == (["in/a.csv"], EXAMPLES.encode())


def test_an_input_is_not_replaced(bucket):
    url = bucket.put("in/a.csv", EXAMPLES)
    for given in (url, bucket.url, f"{bucket.url}/in/", f"{bucket.url}/*/*.csv"):
        with pytest.raises(knnsql.Error, match="is an input"):
            protect_inputs([url], [given])
    protect_inputs([url], [f"{bucket.url}/in/*.parquet", "train.csv"])


@pytest.mark.slow
def test_the_commands(bucket):
    url = bucket.put("borrowers.csv", BORROWERS)
    run("load", url, "--db", "bank.duckdb")
    with duckdb.connect("bank.duckdb") as con:
        assert con.sql("SELECT sum(age) FROM borrowers").fetchall() == [(210,)]
    training = ["--train", url, "--label", "overdue", "--k", "1"]
    assert "is an input" in run("query", "SELECT 1", *training, "-o", url, status=1).stderr
    run("report", *training, "-o", f"{bucket.url}/risk.html")
    assert b"</html>" in bucket.get("risk.html")


@pytest.mark.slow
def test_the_service_reaches_only_allowed_prefixes(bucket, proxy):
    with knnsql.connect("bank.duckdb") as con:
        knnsql.fit(con, "m", "train.csv", label="y", k=1)
    for key in ("open/a.csv", "open-not/a.csv"):
        bucket.put(key, "x\n1.5\n")
    with serving("bank.duckdb", "--allow-dir", f"{bucket.url}/open") as server:
        proxy.reset()
        assert server.rows(f"SELECT prediction FROM knn_predict('{bucket.url}/open')") == [("a",)]
        assert server.rows(f"FROM read_csv('{bucket.url}/open/*.csv')") == [(1.5,)]
        assert all("open/" in path.replace("%2F", "/") or path.endswith("/open") for _, path in proxy.requests)
        proxy.reset()
        for path in ("open-not/a.csv", "open*/a.csv", "open/../open-not/a.csv", "open-not/../open/a.csv", ""):
            for call in ("knn_predict('{}')", "read_csv('{}')", "read_csv('knnsql+{}')"):
                query, words = "FROM " + call.format(f"{bucket.url}/{path}"), "--allow-dir|does not resolve|takes only"
                with pytest.raises(dbapi.Error, match=words):
                    server.rows(query)
                with server.postgres() as con, pytest.raises(psycopg.Error, match=words):
                    con.execute(query)
        assert proxy.requests == []


@pytest.mark.parametrize("base, package", [("gs://box", "gcsfs"), ("abfs://box@account.dfs.core.windows.net", "adlfs")])
def test_the_other_schemes_on_a_file_system_in_memory(con, monkeypatch, base, package):
    class Store(MemoryFileSystem):
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace(base, "/box"))

    store = Store()
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: (store, url))
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(knnsql.Error, match="'storage' extra"):
        rows(con, f"{base}/in/a.csv")
    monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    store.pipe("/box/in/a.csv", b"x\n1.5\n")
    assert knnsql.score(con, f"{base}/in/*.csv", f"{base}/out/")["rows"] == 1
    assert knnsql.score(con, f"{base}/in", f"{base}/out/")["skipped"] == 1
    assert rows(con, f"{base}/out/a.parquet")[0][:2] == (1.5, "a")


@pytest.mark.parametrize(
    "path, words",
    [
        ("s3://me:hush@box/a.csv", "holds a password"),
        ("s3://me:hush/hush@box/a.csv", "holds a password"),
        ("s3://box/a.csv?X-Amz-Signature=hush", "holds a password or a query"),
        ("http://me:hush@127.0.0.1/a.csv?sig=hush", "takes only s3://"),
        ("s3://*/a.csv", "must start with s3://BUCKET/"),
        (Path("s3://box/a.csv"), "give it as a str"),
        ("s3://box//a.csv", "does not resolve"),
    ],
)
def test_a_bad_url_is_refused_before_any_request(con, proxy, path, words):
    for attempt in (
        lambda: rows(con, path),
        lambda: write(con.sql("SELECT 1"), path),
        lambda: knnsql.fit(con, "other", path, label="y"),
        lambda: knnsql.score(con, "train.csv", path),
    ):
        with pytest.raises(knnsql.Error, match=words) as caught:
            attempt()
        assert "hush" not in str(caught.value)
    assert proxy.requests == []
