"""Which paths name objects in a bucket, and how such a name is checked and taken apart. Nothing here connects."""

import os
import re

from knnsql.errors import Error

PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "abfs": "adlfs"}
"""The fsspec package for each scheme."""

IN_SQL = "knnsql+"
"""What precedes a scheme in the SQL that knnsql writes, so that a plain s3:// stays with DuckDB's own extensions."""

EMPTY_NAME = "\x1f"
"""What stands there between the slashes of a listed key such as in//a.csv, so that nothing takes them for one."""

_SECRETS = re.compile(r"(?<=:/)/?[^/\s]*:[^\s@]*@|\?[\w-]+=\S*")


def is_url(name: str | os.PathLike[str]) -> bool:
    """pathlib makes s3:/bucket of s3://bucket. One letter is a Windows drive."""
    return bool(re.match(r"[A-Za-z][\w+]+:[/\\]", os.fspath(name)))


def without_secrets(text: str) -> str:
    """Text without the passwords and the queries of its URLs. A query may hold a signature."""
    return _SECRETS.sub(lambda found: "?***" if found[0].startswith("?") else "/***@", text)


def check_url(path: str | os.PathLike[str]) -> None:
    """Refuse a URL that is no plain name of an object or a prefix. A local path passes."""
    if not is_url(name := os.fspath(path)):
        return
    shown, (scheme, _, rest) = without_secrets(name), name.partition(":")
    if scheme not in PACKAGES:
        raise Error(f"{shown} is a URL, but knnsql takes only s3://, gs:// and abfs:// URLs. Use a local file.")
    if shown != name:
        raise Error(f"{shown} holds a password or a query. Leave it out, and give credentials in the environment.")
    if not re.match(r"//\w[\w.@-]*(/|$)", rest):
        raise Error(f"{name} must start with {scheme}://BUCKET/. In Python give it as a str, since a Path drops a /.")
    if {"", ".", ".."} & set(rest[2:].removesuffix("/").split("/")):
        raise Error(f"{name} has //, /./ or /../ in it, which a bucket does not resolve. Write the path without it.")


def in_sql(url: str) -> str:
    return IN_SQL + re.sub("(?<=[^:]/)(?=/)", EMPTY_NAME, url)


def absolute(name: str) -> str:
    return name.rstrip("/") if is_url(name) else os.path.abspath(name)


def resolved(name: str | os.PathLike[str]) -> str:
    """The one name of a file, whichever links lead to it."""
    return absolute(os.fspath(name)) if is_url(name) else os.path.realpath(name)


def bucket_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


def lineage(url: str) -> list[str]:
    """A URL's bucket, each folder below that, and the URL itself."""
    parts = absolute(url).split("/")
    return ["/".join(parts[:end]) for end in range(3, len(parts) + 1)]


def fixed_part(url: str) -> str:
    """A URL up to the first name in it that has a wildcard."""
    return [each for each in lineage(url) if not re.search(r"[*?[]", each)][-1]
