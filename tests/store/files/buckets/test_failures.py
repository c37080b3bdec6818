"""Dropped connections, missing buckets, bad credentials and Ctrl-C."""

import itertools
import logging
import os
import signal
import tempfile
import time
import traceback
import urllib.request

import numpy as np
import pytest
import s3fs
from aiobotocore.session import AioSession
from scoring import nearest

import knnsql
from knnsql.service.config import ServerConfig
from knnsql.store import files
from knnsql.store.files import objects
from knnsql.store.files.outputs import atomic_write

from .conftest import SECRET

pytestmark = pytest.mark.slow

VALUES = np.random.default_rng(0).uniform(2, 4, 3000)


@pytest.fixture(autouse=True)
def no_temporary_file_is_left(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    yield
    assert os.listdir(tempfile.tempdir) == []


def after(skipped, method, key, times=10**9):
    """Chooses such requests, after the first few."""
    seen = itertools.count()
    return lambda verb, path: verb == method and key in path and skipped <= next(seen) < skipped + times


def upload_in_parts(url, size=2 * objects._PART_BYTES + 1):
    with atomic_write(url) as partial, open(partial, "wb") as file:
        file.write(bytes(size))


@pytest.mark.parametrize("method, key", [("GET", "/a.parquet"), ("PUT", "/out.parquet")])
def test_one_drop_is_retried(con, bucket, proxy, method, key):
    proxy.drops = after(0, method, key, times=1)
    knnsql.score(con, bucket.put("a.parquet", x=VALUES), f"{bucket.url}/out.parquet")
    assert bucket.column("out.parquet") == nearest(VALUES)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_download_that_drops_at_any_step_fails_the_job(con, bucket, proxy, monkeypatch, name):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    bucket.put("a.parquet", x=VALUES)
    bucket.put("a.csv", "x\n" + "\n".join(map(str, VALUES)))
    for skipped in itertools.count():
        proxy.drops = after(skipped, "GET", f"/{name}", times=1)
        try:
            knnsql.score(con, f"{bucket.url}/{name}", f"{bucket.url}/out.parquet")
            break
        except knnsql.Error as error:
            assert str(error).startswith(f"Cannot read {bucket.url}/{name}: ")
            assert str(error).endswith("try again.") and str(error).count("Cannot") == 1
            assert bucket.keys() == ["a.csv", "a.parquet"]
    assert skipped > 2 and bucket.column("out.parquet") == nearest(VALUES)


def test_an_upload_that_keeps_dropping_fails_alone_and_the_rerun_makes_it(con, bucket, proxy):
    for name in "ab":
        bucket.put(f"in/{name}.parquet", x=VALUES)
    proxy.drops = after(0, "PUT", "/out/b")
    with pytest.raises(knnsql.Error, match="1 of 2 inputs .* Cannot write s3://.*/out/b.parquet"):
        knnsql.score(con, f"{bucket.url}/in", f"{bucket.url}/out")
    assert bucket.keys() == ["in/a.parquet", "in/b.parquet", "out/a.parquet"]
    proxy.reset()
    report = knnsql.score(con, f"{bucket.url}/in", f"{bucket.url}/out")
    assert [each["status"] for each in report["outputs"]] == ["skipped", "written"]


def test_a_dropped_part_leaves_the_old_object_and_no_parts(bucket, proxy):
    url = bucket.put("out.csv", "old")
    proxy.drops = after(2, "PUT", "partNumber")
    with pytest.raises(knnsql.Error, match="Cannot write s3://"):
        upload_in_parts(url)
    assert (bucket.keys(), bucket.get("out.csv")) == (["out.csv"], b"old")
    proxy.reset()
    upload_in_parts(url)
    assert bucket.get("out.csv") == bytes(2 * objects._PART_BYTES + 1)


def test_ctrl_c_withdraws_an_upload(bucket, proxy):
    def interrupt(method, path):
        if "partNumber=1" in path:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)

    proxy.drops = interrupt
    with pytest.raises(KeyboardInterrupt):
        upload_in_parts(f"{bucket.url}/out.csv")
    assert bucket.keys() == []


def test_ctrl_c_in_a_download_is_not_taken_for_a_damaged_file(con, bucket, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(s3fs.S3File, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        files.select(con, bucket.put("a.parquet", x=VALUES))


def attempts(con, base):
    return [
        lambda: knnsql.fit(con, "other", f"{base}/a.csv", label="y"),
        lambda: knnsql.score(con, f"{base}/in/*.csv", "out.csv"),
        lambda: knnsql.score(con, "train.csv", f"{base}/out/"),
        lambda: upload_in_parts(f"{base}/out.csv", 1),
    ]


def test_a_missing_bucket_is_told_from_a_missing_object(con, bucket):
    for attempt in [*attempts(con, "s3://absent"), lambda: ServerConfig(port=0, allow_dirs=["s3://absent/in"])]:
        with pytest.raises(knnsql.Error, match="There is no bucket s3://absent. Check its name"):
            attempt()
    with pytest.raises(knnsql.Error, match="There is no Parquet, CSV, JSON or xlsx file at s3://"):
        attempts(con, bucket.url)[0]()


@pytest.fixture
def unknown_key(proxy):
    """The server checks keys, and knows none."""

    def check_after(requests):
        url = f"http://127.0.0.1:{proxy.target}/moto-api/reset-auth"
        urllib.request.urlopen(urllib.request.Request(url, requests, {"Content-Type": "text/plain"})).close()

    check_after(b"0")
    yield
    check_after(b"inf")


@pytest.fixture
def no_key(monkeypatch):
    """The dummy key stays in the environment, and the search for credentials is made to find nothing."""

    async def nothing(session):
        return None

    monkeypatch.setattr(AioSession, "get_credentials", nothing)
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("credentials", ["unknown_key", "no_key"])
def test_bad_credentials_are_named_and_not_shown(con, bucket, request, caplog, credentials):
    caplog.set_level(logging.INFO)
    request.getfixturevalue(credentials)
    for attempt in attempts(con, bucket.url):
        with pytest.raises(knnsql.Error, match="Cannot .* s3://.* Check the credentials") as caught:
            attempt()
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_signed_url_in_a_librarys_error_is_not_shown(con, bucket, monkeypatch):
    def fail(*arguments):
        raise RuntimeError(f"No answer from http://127.0.0.1/a.csv?sv=1&sig={SECRET} in time")

    monkeypatch.setattr(objects, "_filesystem", fail)
    with pytest.raises(knnsql.Error, match="No answer from") as caught:
        attempts(con, bucket.url)[0]()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
