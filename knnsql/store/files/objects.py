"""Objects in S3, Google Cloud Storage and Azure, through fsspec and the credentials that its packages find.

A failure of the store is an Error and never an OSError, so that no caller takes it for a missing or damaged file.
"""

import io
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from knnsql.errors import Error, require
from knnsql.store.files.urls import PACKAGES, bucket_of, is_url, without_secrets

_READ_BYTES, _PART_BYTES, _MOST_PARTS = 1 << 20, 1 << 23, 10_000


def _filesystem(url: str) -> Any:
    """fsspec keeps the instance. Its listings are not kept, since a later statement must see what has changed."""
    require(PACKAGES[url.partition(":")[0]], "storage")
    return require("fsspec", "storage").url_to_fs(bucket_of(url), use_listings_cache=False)[0]


class Denied(Error):
    """The store does not accept the credentials, or they do not allow this."""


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
        if isinstance(error, PermissionError) or "credential" in cause.lower():
            raise Denied(f"{failed} Check the credentials, and that they may {verb} it.") from None
        if isinstance(error, FileNotFoundError):
            raise Error(f"Cannot {verb} {url}: there is no such bucket or object. Check the path.") from None
        raise Error(f"{failed} Check the connection and the credentials, and try again.") from None


def info(url: str) -> dict[str, Any]:
    """What the store says of an object or a folder, with its `type` and `size`. It is empty if there is none."""
    with _errors("read", url), suppress(FileNotFoundError):
        return dict(_filesystem(url).info(url))
    return {}


def exists(path: str) -> bool:
    """Whether there is such a local file or object."""
    return bool(info(path)) if is_url(path) else os.path.exists(path)


def check_bucket(url: str) -> None:
    """Credentials that are limited to a prefix may not ask about its bucket."""
    with suppress(Denied):
        if not info(bucket_of(url)):
            raise Error(f"There is no bucket {bucket_of(url)}. Check its name, or create it.")


def find(folder: str, depth: int | None = None) -> list[str]:
    """The objects below a folder, without the empty ones that some tools make to stand for folders."""
    with _errors("list", folder), suppress(FileNotFoundError):
        names = _filesystem(folder).find(folder, maxdepth=depth)
        return [_url_of(name, folder) for name in names if not name.endswith("/")]
    return []


def glob(pattern: str) -> dict[str, bool]:
    """The matches of a pattern, and whether each is a folder."""
    with _errors("list", pattern), suppress(FileNotFoundError):
        found = _filesystem(pattern).glob(pattern, detail=True)
        return {_url_of(name, pattern): each["type"] != "file" or name.endswith("/") for name, each in found.items()}
    return {}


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
    part = _PART_BYTES * (1 + os.path.getsize(local) // (_PART_BYTES * _MOST_PARTS))
    # By default s3fs would hold ten parts of 50 MB.
    sizes = {"s3": {"chunksize": part, "max_concurrency": 2}, "gs": {"chunksize": part}, "abfs": {"max_concurrency": 2}}
    abandoned = threading.Event()

    def after_part(*progress: object, **details: object) -> None:
        check()
        if abandoned.is_set():
            raise Error(f"The upload of {url} was stopped.")

    # Ctrl-C would end only the wait for an upload. An exception inside the upload makes it withdraw its parts.
    with _errors("write", url), ThreadPoolExecutor(1, thread_name_prefix="knnsql-upload") as pool:
        callback = require("fsspec.callbacks", "storage").Callback(hooks={"stop": after_part})
        try:
            sent = pool.submit(_filesystem(url).put_file, local, url, callback=callback, **sizes[url.split(":")[0]])
            while not sent.done():
                wait([sent], timeout=0.1)  # Ctrl-C may not end an endless wait.
            sent.result()
        finally:
            abandoned.set()
