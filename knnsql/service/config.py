"""A server's options, and the checks that they pass before it starts."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
lazy import ssl

from knnsql.errors import Error
from knnsql.store.files import objects
from knnsql.store.files.urls import absolute, check_url, is_url


@dataclass(frozen=True)
class ServerConfig:
    """The flags of knnsql serve. The token is KNNSQL_TOKEN, or else a random one."""

    host: str = "127.0.0.1"
    port: int = 31337
    write: bool = False
    allow_dirs: Sequence[str] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    timeout: float = 300
    memory_limit: str | None = None
    spill_dir: str | None = None
    max_transactions: int = 64
    transaction_timeout: float = 600
    metrics: str | None = None
    trust_clients: bool = False
    pg_port: int | None = None
    max_connections: int = 100
    token: str = field(default_factory=lambda: os.environ.get("KNNSQL_TOKEN") or secrets.token_urlsafe(24), repr=False)

    def __post_init__(self) -> None:
        if not self.token or not all("!" <= character <= "~" for character in self.token):
            raise Error("KNNSQL_TOKEN must be ASCII with no spaces, since it travels in a header. Unset it to get one.")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise Error("TLS needs both --tls-cert and --tls-key. Give the other one too.")
        if not self.tls_cert and not _is_loopback(self.host):
            raise Error(
                f"--host {self.host} can be reached from other machines, so the token and the data need TLS. "
                "Give --tls-cert and --tls-key, or serve on 127.0.0.1."
            )
        for url in self.urls:
            check_url(url)
            objects.check_bucket(url)
        for flag, folder in self.folders:
            if not Path(folder).is_dir():
                raise Error(f"{flag} {folder} is not a folder. Name one that exists.")
            if self.tls_key and _is_inside(self.tls_key, folder):
                raise Error(f"{flag} {folder} would let clients read the key {self.tls_key}. Keep it elsewhere.")
            # A link to the file, if it lies in the folder, could be replaced too.
            code = self.metrics
            if self.write and code and (_is_inside(code, folder) or _is_inside(Path(code).parent, folder)):
                raise Error(
                    f"The metrics file {code} is inside {flag} {folder}, where a client could replace it with "
                    "code that the next start would run. Move it out of that folder."
                )
        self.tls_context()
        # A server on that port probably holds the database's lock too, so this comes before waiting for it.
        with self.listen(self.port, "--port"):
            if self.pg_port is not None:
                self.listen(self.pg_port, "--pg-port").close()

    @property
    def folders(self) -> list[tuple[str, str]]:
        """The local folders that clients can reach, each with its flag."""
        allowed = [("--allow-dir", folder) for folder in self.allow_dirs if not is_url(folder)]
        given = [*allowed, ("--spill-dir", self.spill_dir)]
        return [(flag, folder) for flag, folder in given if folder is not None]

    @property
    def urls(self) -> list[str]:
        """The folders in buckets that clients can read."""
        return [absolute(url) for url in self.allow_dirs if is_url(url)]

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def certificates(self) -> list[tuple[bytes, bytes]]:
        """The key and its certificate."""
        if not (self.tls_cert and self.tls_key):
            return []
        return [(Path(self.tls_key).read_bytes(), Path(self.tls_cert).read_bytes())]

    def tls_context(self) -> ssl.SSLContext | None:
        """This also checks the pair for gRPC, which would not say what is wrong with it."""
        if not (self.tls_cert and self.certificates()):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise Error(
                f"{self.tls_cert} and {self.tls_key} must be a PEM certificate and its key, with no passphrase: {error}"
            ) from error
        return context

    def listen(self, port: int, flag: str) -> socket.socket:
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server((self.host, port), family=family)
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (while")[0]
            raise Error(f"Cannot listen on port {port} of {self.host}: {cause}. Choose another {flag}.") from error


def _is_inside(path: str | Path, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
