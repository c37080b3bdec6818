"""Objects in S3, Google Cloud Storage and Azure, through fsspec and the credentials that its packages find.

A failure of the store is an Error and never an OSError, so that no caller takes it for a missing or damaged file.
"""

import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from glob import translate
from typing import Any, BinaryIO

from knnsql.errors import Error, require
from knnsql.store.files.urls import PACKAGES, bucket_of, is_url, lineage, without_secrets

_READ_BYTES, _PART_BYTES, _MOST_PARTS = 1 << 20, 1 << 23, 10_000
_CONTENT_TYPES = {
    ".parquet": "application/vnd.apache.parquet",
    ".csv": "text/csv; charset=utf-8",
    ".tsv": "text/tab-separated-values; charset=utf-8",
    ".json": "application/json",
    ".jsonl": "application/x-ndjson",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".html": "text/html; charset=utf-8",
}


def _filesystem(url: str) -> Any:
    """fsspec keeps the instance. Its listings are not kept, since a later statement must see what has changed."""
    require(PACKAGES[url.partition(":")[0]], "storage")
    return require("fsspec", "storage").url_to_fs(bucket_of(url), use_listings_cache=False)[0]


class Denied(Error):
    """The store does not accept the credentials, or they do not allow this."""


def _is_refusal(error: Exception) -> bool:
    """s3fs raises PermissionError, gcsfs a plain OSError or one with a `code`, and Azure one with a `status_code`."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden")


@contextmanager
def _errors(verb: str, url: str) -> Iterator[None]:
    """Each package has exceptions of its own. They are not chained, since their text may hold a signed URL."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = without_secrets(str(getattr(error, "strerror", None) or error).strip().split("\n")[0]).rstrip(". ")
        failed = f"Cannot {verb} {url}: {cause or type(error).__name__}."
        if _is_refusal(error) or "credential" in cause.lower():
            raise Denied(f"{failed} Check the credentials, and that they may {verb} it.") from None
        if isinstance(error, FileNotFoundError):
            raise Error(f"Cannot {verb} {url}: there is no such bucket or object. Check the path.") from None
        raise Error(f"{failed} Check the connection and the credentials, and try again.") from None


def info(url: str) -> dict[str, Any]:
    """What the store says of an object or a folder, with its `type` and `size`. It is empty if there is none."""
    with _errors("read", url), suppress(FileNotFoundError):
        found = dict(_filesystem(url).info(url))
        # Some tools mark a folder with an empty object of the same name.
        if found["type"] == "file" and (not found["size"] or url.endswith("/")) and children(url):
            found["type"] = "directory"
        return found
    return {}


def exists(path: str) -> bool:
    """Whether there is such a local file or object."""
    return bool(info(path)) if is_url(path) else os.path.exists(path)


def check_bucket(url: str) -> None:
    """Credentials that are limited to a prefix may not ask about its bucket."""
    bucket = bucket_of(url)
    with suppress(Denied), _errors("list", bucket):
        try:
            if not info(bucket):
                _filesystem(bucket).ls(bucket)  # gcsfs misses an empty bucket if it may only ask about objects.
        except FileNotFoundError:
            raise Error(f"There is no bucket {bucket}. Check its name, or create it.") from None


def children(folder: str) -> dict[str, bool]:
    """What is directly in a folder, and whether each is a folder. Of an object and a folder of one name, the folder."""
    folder = folder.rstrip("/")
    found: dict[str, bool] = {}
    with _errors("list", folder), suppress(FileNotFoundError):
        listing = _filesystem(folder).ls(folder, detail=True)
        if [(_url_of(each["name"], folder), each["type"]) for each in listing] == [(folder, "file")]:
            listing = _past_marker(folder).values()
        for each in listing:
            if (url := _url_of(each["name"], folder)).startswith(f"{folder}/"):
                name, slash, _ = url[len(folder) + 1 :].partition("/")
                child = f"{folder}/{name}"
                found[child] = found.get(child) or bool(slash) or _is_folder(each)
    return found


def find(folder: str) -> list[str]:
    """The objects below a folder, without the empty ones that some tools make to stand for folders."""
    folder = folder.rstrip("/")
    with _errors("list", folder), suppress(FileNotFoundError):
        listing = _filesystem(folder).find(folder, detail=True)
        if [_url_of(name, folder) for name in listing] == [folder]:
            listing = _past_marker(folder)
        sizes = {_url_of(name, folder): each["size"] for name, each in listing.items() if not _is_folder(each)}
        folders = _folders_above(sizes)
        return [url for url, size in sizes.items() if url.startswith(f"{folder}/") and (size or url not in folders)]
    return []


def _past_marker(folder: str) -> dict[str, dict[str, Any]]:
    """adlfs lists a folder that has a marker as that one file. A search by prefix finds the rest, and maybe more."""
    bucket = bucket_of(folder)
    return dict(_filesystem(folder).find(bucket, prefix=f"{folder[len(bucket) + 1 :]}/", detail=True))


def glob(folder: str, pattern: str) -> dict[str, bool]:
    """The matches of a pattern in a folder, and whether each is a folder. The folder's own name is no pattern."""
    first, slash, rest = pattern.partition("/")
    if first == "**":
        files = find(folder)
        below = dict.fromkeys(files, False) | dict.fromkeys(_folders_above(files), True)
        matches = re.compile(translate(pattern.rstrip("/"), recursive=True, include_hidden=True, seps="/")).match
        names = {url: re.sub("/+", "/", url[len(folder) :])[1:] for url in below}
        return {url: below[url] for url, name in names.items() if name and matches(name)}
    found = {
        url: is_folder for url, is_folder in children(folder).items() if fnmatchcase(url[len(folder) + 1 :], first)
    }
    if not slash:
        return found
    folders = [url for url, is_folder in found.items() if is_folder]
    return {**glob(url, rest) for url in folders} if rest else dict.fromkeys(folders, True)


def _is_folder(listed: dict[str, Any]) -> bool:
    return listed["type"] != "file" or listed["name"].endswith("/")


def _folders_above(urls: Iterable[str]) -> set[str]:
    return {*lineage(url)[:-1] for url in urls}


def _url_of(listed: str, beside: str) -> str:
    """A listing gives bucket/key, without the scheme or Azure's account."""
    return f"{bucket_of(beside)}/{listed.strip('/').partition('/')[2]}".rstrip("/")


def remove(path: str) -> None:
    """Remove a local file or an object."""
    if not is_url(path):
        return os.remove(path)
    with _errors("remove", path):
        return _filesystem(path).rm_file(path)


def open_binary(path: str) -> BinaryIO:
    """A local file or an object, to read. Only the ranges that are read are downloaded."""
    return io.BufferedReader(_Download(path), _READ_BYTES) if is_url(path) else open(path, "rb")


class _Download(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self.url = url
        with _errors("read", url):
            self.file = _filesystem(url).open(url, "rb", cache_type="none")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self.file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        data = self.readall(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self, most: int = -1) -> bytes:
        with _errors("read", self.url):
            return bytes(self.file.read(most))


def upload(local: str, url: str, check: Callable[[], None]) -> None:
    """The store shows the object once all of it is there. `check` is called after each part, and raises to stop."""
    size = os.path.getsize(local)
    part = _PART_BYTES * (1 + size // (_PART_BYTES * _MOST_PARTS))
    content_type = _CONTENT_TYPES.get(os.path.splitext(url)[1].lower(), "application/octet-stream")
    options = {
        # By default s3fs would hold ten parts of 50 MB.
        "s3": {"chunksize": part, "max_concurrency": 2, "ContentType": content_type},
        "gs": {"chunksize": part, "content_type": content_type},
        "abfs": {"max_concurrency": 2, "content_settings": {"content_type": content_type}},
    }[url.partition(":")[0]]
    abandoned = threading.Event()

    def after_part(*progress: object, **details: object) -> None:
        check()
        if abandoned.is_set():
            raise Error(f"The upload of {url} was stopped.")

    # Ctrl-C would end only the wait for an upload. An exception inside the upload makes it withdraw its parts.
    with _errors("write", url), ThreadPoolExecutor(1, thread_name_prefix="knnsql-upload") as pool:
        callback = require("fsspec.callbacks", "storage").Callback(hooks={"stop": after_part})
        try:
            sent = pool.submit(_filesystem(url).put_file, local, url, callback=callback, **options)
            while not sent.done():
                wait([sent], timeout=0.1)  # Ctrl-C may not end an endless wait.
            sent.result()
        finally:
            abandoned.set()
    with suppress(Denied):  # Credentials may allow writing alone.
        if (stored := info(url).get("size", 0)) != size:
            raise Error(
                f"{url} has {stored:,} bytes after the upload of {size:,}. "
                "Check that no other job writes to it, and run this one again."
            )
