"""An S3 server on loopback. Every test here has dummy credentials, that endpoint, and no metadata service."""

import io
import os
import re
import subprocess
import sys
import threading
import uuid

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from scoring import wait_for

from .proxy import Proxy

SECRET = "dummy-secret-never-shown"


@pytest.fixture(scope="package")
def proxy(tmp_path_factory):
    log = tmp_path_factory.mktemp("moto") / "log"
    with pytest.MonkeyPatch.context() as patch, log.open("w") as errors:
        for name in [name for name in os.environ if re.match(r"(?i)aws_|fsspec_|\w+_proxy$", name)]:
            patch.delenv(name)
        for name, value in {
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull),
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1",
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_CONFIG_DIR": str(log.parent),
        }.items():
            patch.setenv(name, value)
        patch.setattr("fsspec.config.conf", {})
        patch.setattr(s3fs.S3FileSystem, "retries", 2)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
        with subprocess.Popen(command, stdout=errors, stderr=errors) as server:
            try:
                wait_for(lambda: "Press CTRL" in log.read_text() or server.poll() is not None)
                with Proxy(int(re.search(r"127.0.0.1:(\d+)", log.read_text())[1])) as proxy:
                    threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
                    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
                    s3fs.S3FileSystem.clear_instance_cache()
                    proxy.client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{proxy.target}")
                    yield proxy
                    proxy.shutdown()
            finally:
                server.kill()


class Bucket:
    """A new bucket as boto3 sees it, past the proxy."""

    def __init__(self, client):
        self.client, self.name = client, f"test-{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, content=None, **columns):
        if columns:
            pq.write_table(pa.table(columns), content := io.BytesIO(), row_group_size=1000)
            content = content.getvalue()
        self.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def column(self, key, name="prediction"):
        return pq.read_table(pa.BufferReader(self.get(key)))[name].to_pylist()

    def keys(self):
        """Its objects, and any upload that was neither finished nor withdrawn."""
        uploads = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        found = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return sorted(each["Key"] for each in found) + [f"parts of {each['Key']}" for each in uploads]


@pytest.fixture(autouse=True)
def bucket(proxy, tiny_model):
    proxy.reset()
    return Bucket(proxy.client)
