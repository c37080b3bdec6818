"""The gRPC server, which checks each call's token before it reads any message.

It is grpcio's, because pyarrow's Flight server first reads a message of any size.
"""

import base64
import hmac
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

from knnsql.errors import Error, require
from knnsql.service.config import ServerConfig
from knnsql.service.status import StatusError, status_of

grpc: Any = require("grpc", "serve")

MESSAGE_BYTES = 64 * 2**20
THREADS = 1024
"""Each running call has a thread. Further calls wait."""


class Client:
    """The caller of one RPC. Making one checks its token, sent as a bearer token or as the password of any user."""

    def __init__(self, context: Any, token: str) -> None:
        self.context, self._token = context, token
        scheme, _, given = dict(context.invocation_metadata()).get("authorization", "").partition(" ")
        given, _, self.connection_id = given.strip().partition(" ")
        is_password = scheme.lower() == "basic"
        if not given:
            advice = "Send it as the password, or in the header 'authorization: Bearer TOKEN'."
            raise StatusError("UNAUTHENTICATED", f"This server needs its token. {advice}")
        if not hmac.compare_digest(_password(given) if is_password else given.encode(), token.encode()):
            advice = "Use the server's KNNSQL_TOKEN, or the one that it printed when it started."
            raise StatusError("UNAUTHENTICATED", f"The token is wrong. {advice}")

    def send_bearer(self) -> None:
        """Drivers adopt this header for their later calls, so it can also carry the id of their connection."""
        header = f"Bearer {self._token} {self.connection_id}".rstrip()
        self.context.send_initial_metadata([("authorization", header)])


type Method = Callable[[Client, Iterator[bytes]], Iterable[bytes]]
"""Takes the serialized requests, and returns the serialized responses."""


def listen(config: ServerConfig, methods: Mapping[str, Method]) -> tuple[Any, str]:
    """Start serving Flight's methods. Returns the gRPC server and its URI."""

    def respond(method: Method, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            # gRPC reports the end of an upload before it reports that the client died. Reading twice waits for it.
            yield from method(Client(context, config.token), chain(requests, requests))
        except Exception as error:
            status = status_of(error)
            context.abort(grpc.StatusCode[status.code], str(status))

    # gRPC reads a unary request before it calls the handler, so every method is declared to stream. On the wire, a
    # unary request or response is a stream of one message.
    handlers = {name: grpc.stream_stream_rpc_method_handler(partial(respond, each)) for name, each in methods.items()}
    server = grpc.server(
        ThreadPoolExecutor(THREADS, "call"),
        [grpc.method_handlers_generic_handler("arrow.flight.protocol.FlightService", handlers)],
        options=[("grpc.max_receive_message_length", MESSAGE_BYTES + 2**16), ("grpc.so_reuseport", 0)],
    )
    address, certificates = config.address(config.port), config.certificates()
    try:
        if certificates:
            port = server.add_secure_port(address, grpc.ssl_server_credentials(certificates))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise Error(f"Cannot listen on {address}. Choose another --port.") from error
    server.start()
    return server, f"grpc{'+tls' if certificates else ''}://{config.address(port)}"


def _password(credentials: str) -> bytes:
    try:
        # Some drivers leave out the padding.
        return base64.b64decode(credentials + "==").partition(b":")[2]
    except ValueError:
        return b""
