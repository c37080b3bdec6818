"""Who may connect, and from where."""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyarrow import flight

from knnsql.errors import Error


@dataclass(frozen=True)
class Settings:
    """How a server is run. Making one checks it."""

    token: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = 31337
    write: bool = False
    allow_dirs: Sequence[str] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    timeout: float = 300
    memory_limit: str | None = None
    metrics: str | None = None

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
        for folder in self.allow_dirs:
            if not Path(folder).is_dir():
                raise Error(f"--allow-dir {folder} is not a folder. Name one that exists.")
            if self.tls_key and _is_inside(self.tls_key, folder):
                raise Error(f"--allow-dir {folder} would let clients read the key {self.tls_key}. Keep it elsewhere.")
            # A link to the file, if it lies in the folder, could be replaced too.
            code = self.metrics
            if self.write and code and (_is_inside(code, folder) or _is_inside(Path(code).parent, folder)):
                raise Error(
                    f"The metrics file {code} is inside --allow-dir {folder}, where a client could replace it with "
                    "code that the next start would run. Move it out of that folder."
                )

    def address(self, port: int) -> str:
        """The URI that clients connect to."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"grpc{'+tls' if self.tls_cert else ''}://{host}:{port}"

    def certificates(self) -> list[tuple[bytes, bytes]]:
        """The certificate and its key, as Flight takes them. gRPC would not say what is wrong with a bad pair."""
        if not (self.tls_cert and self.tls_key):
            return []
        import ssl

        pair = Path(self.tls_cert).read_bytes(), Path(self.tls_key).read_bytes()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise Error(
                f"{self.tls_cert} and {self.tls_key} must be a PEM certificate and its key, with no passphrase: {error}"
            ) from error
        return [pair]

    def check_port(self) -> None:
        """Fail if the address cannot be listened on, which gRPC would also not explain."""
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            socket.create_server((self.host, self.port), family=family).close()
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (while")[0]
            raise Error(f"Cannot listen on port {self.port} of {self.host}: {cause}. Choose another --port.") from error


def _is_inside(path: str | Path, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class TokenCheck(flight.ServerMiddlewareFactory):
    """Lets a call through if it carries the token, as a bearer token or as the password of any user."""

    def __init__(self, token: str) -> None:
        super().__init__()
        self._token = token

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> "_Bearer | None":
        scheme, _, given = headers.get("authorization", [""])[0].partition(" ")
        is_password = scheme.lower() == "basic"
        if not given:
            raise flight.FlightUnauthenticatedError(
                "This server needs its token. Send it as the password, or in the header 'authorization: Bearer TOKEN'"
            )
        if not hmac.compare_digest(_password(given) if is_password else given.encode(), self._token.encode()):
            raise flight.FlightUnauthenticatedError(
                "The token is wrong. Use the server's KNNSQL_TOKEN, or the one that it printed when it started"
            )
        return _Bearer(self._token) if is_password else None


def _password(credentials: str) -> bytes:
    try:
        # Some drivers leave out the padding.
        return base64.b64decode(credentials + "==").partition(b":")[2]
    except ValueError:
        return b""


class _Bearer(flight.ServerMiddleware):
    """Tells a client that signed in with a password what to send from then on."""

    def __init__(self, token: str) -> None:
        self._token = token

    def sending_headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self._token}"}


class Handshake(flight.ServerAuthHandler):
    """Answers the handshake that drivers sign in with. `TokenCheck` has already seen its headers."""

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        pass

    def is_valid(self, token: bytes) -> str:
        return ""
