"""Stores in memory that refuse and list as gcsfs and adlfs do, with credentials for one prefix."""

import sys
import types

import fsspec
import pytest
from azure.core.exceptions import HttpResponseError
from fsspec.spec import AbstractFileSystem

import knnsql
from knnsql.store.files.urls import PACKAGES

pytestmark = pytest.mark.usefixtures("tiny_model")


class Store(AbstractFileSystem):
    """Like adlfs, it lists a folder's marker as a file, finds nothing below one, and ignores `maxdepth`."""

    cachable = False

    def __init__(self, refusal, objects):
        super().__init__()
        self.refusal, self.objects, self.searched, self.options = refusal, objects, [], {}

    @classmethod
    def _strip_protocol(cls, path):
        return path.rpartition("://")[2].rstrip("/")

    def _key(self, path):
        if not (key := self._strip_protocol(path)).startswith("box/team"):
            raise self.refusal
        return key

    def _below(self, path):
        return [key for key in self.objects if key.startswith(self._key(path) + "/")]

    def info(self, path, **options):
        if (key := self._key(path)) in self.objects:
            return {"name": key, "type": "file", "size": len(self.objects[key])}
        if self._below(key):
            return {"name": key, "type": "directory", "size": None}
        raise FileNotFoundError(path)

    def ls(self, path, **options):
        if self._key(path) in self.objects:
            return [self.info(path)]
        depth = self._key(path).count("/") + 2
        names = {("/".join(key.split("/")[:depth]), key.count("/") >= depth) for key in self._below(path)}
        return [{"name": name, "type": "directory"} if is_folder else self.info(name) for name, is_folder in names]

    def find(self, path, prefix="", **options):
        if prefix:
            start = self._key(f"{path}/{prefix}")
            return {name: self.info(name) for name in self.objects if name.startswith(start)}
        self.searched.append(key := self._key(path))
        return [key] if key in self.objects else {name: self.info(name) for name in self._below(key)}

    def cat_file(self, path, start=None, end=None, **options):
        return self.objects[self._key(path)][start:end]

    def put_file(self, local, path, **options):
        with open(local, "rb") as file:
            self.objects[self._key(path)], self.options = file.read(), options


def azure_refusal():
    error = HttpResponseError("This request is not authorized to perform this operation.")
    error.status_code = 403
    return error


@pytest.mark.parametrize(("scheme", "refusal"), [("gs", OSError("Forbidden: b/box/o")), ("abfs", azure_refusal())])
def test_a_job_runs_within_one_prefix_whose_folders_have_markers(con, monkeypatch, scheme, refusal):
    markers = dict.fromkeys(["box/team/in", "box/team/in/a.csv", "box/team/in/a.csv/b.csv"], b"")
    store = Store(refusal, markers | {"box/team/in/a.csv/b.csv/part.csv": b"x\n1.5\n"})
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: (store, url))
    monkeypatch.setitem(sys.modules, PACKAGES[scheme], types.ModuleType("package"))
    team = f"{scheme}://box/team"
    assert knnsql.score(con, f"{team}/in", f"{team}/one.csv")["warnings"] == []
    assert store.objects["box/team/one.csv"].split()[1].startswith(b"1.5,a,")
    assert "text/csv" in str(store.options) and "box/team" not in store.searched
    assert [knnsql.score(con, f"{team}/in", f"{team}/out/")["written"] for _ in range(2)] == [1, 0]
    assert knnsql.score(con, f"{team}/in/*/*/*.csv", "one.csv")["rows"] == 1
    with pytest.raises(knnsql.Error, match="Check the credentials, and that they may"):
        knnsql.score(con, f"{team}/in", f"{scheme}://box/other/one.csv")
