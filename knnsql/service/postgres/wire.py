"""One client's socket, as a stream of PostgreSQL messages. It is also the `Channel` of that client's calls."""

import select
import socket
import ssl
import time
from collections.abc import Buffer, Callable
from contextlib import suppress
from typing import Any

from pygwire.constants import ConnectionPhase, MessageDirection
from pygwire.framing import StandardFraming, StartupFraming

from knnsql.service.calls import REQUEST_BYTES
from knnsql.service.postgres.errors import Fatal

# All that a client gets before it has signed in.
SIGN_IN_BYTES, SIGN_IN_SECONDS = 8192, 5
_BUFFER_BYTES, _WAKE_SECONDS = 2**16, 0.5
# Only Linux tells of a hang-up that lies behind unread bytes.
_HUNG_UP = getattr(select, "POLLRDHUP", 0)


class Wire:
    def __init__(self, client: socket.socket, timeout: float) -> None:
        """`timeout` is the time that a client has to finish a message or to take one, or 0 for no limit."""
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket, self._timeout, self._peer = client, timeout or None, "pg:{}:{}".format(*client.getpeername())
        self._received, self._unsent, self._next = bytearray(), bytearray(), None
        self._sign_in_by: float | None = time.monotonic() + SIGN_IN_SECONDS
        self._sign_in_bytes = SIGN_IN_BYTES
        self.is_cancelled = False
        self.while_waiting: Callable[[], object] = lambda: None  # is called now and then until a message comes

    def signed_in(self) -> None:
        self._sign_in_by = None

    def start_tls(self, context: ssl.SSLContext) -> None:
        if self._received:
            raise Fatal("08P01", "Unencrypted bytes came after the request for TLS.")
        self._wait_until(self._sign_in_by)
        self._socket = context.wrap_socket(self._socket, server_side=True, do_handshake_on_connect=False)
        self._socket.do_handshake()  # Only now can `cancel` reach the socket.

    def peek(self) -> Any:
        """The next message, which the next `receive` gives again."""
        self._next = self.receive()
        return self._next

    def receive(self, phase: ConnectionPhase = ConnectionPhase.READY) -> Any:
        message, self._next, deadline = self._next, None, self._sign_in_by
        while (message := message or self._decode(phase)) is None:
            if self._received and self._timeout:
                deadline = deadline or time.monotonic() + self._timeout
            if deadline and deadline <= time.monotonic():
                raise TimeoutError
            self.while_waiting()
            self._read_some()
        return message

    def _read_some(self) -> None:
        self._socket.settimeout(_WAKE_SECONDS)
        try:
            chunk = self._socket.recv(self._sign_in_bytes if self._sign_in_by else _BUFFER_BYTES)
        except TimeoutError:
            return
        if not chunk:
            raise ConnectionResetError
        self._sign_in_bytes -= len(chunk)
        self._received += chunk

    def _decode(self, phase: ConnectionPhase) -> Any:
        is_first = phase == ConnectionPhase.STARTUP
        limit = SIGN_IN_BYTES if self._sign_in_by else REQUEST_BYTES
        start = 0 if is_first else 1  # Only the first message has no letter before its length.
        if (length := int.from_bytes(self._received[start : start + 4])) > limit:
            advice = "Use a PostgreSQL client." if self._sign_in_by else "Send the rows in several statements."
            raise Fatal("54000", f"The message is over the limit of {limit >> 10:,} KiB. {advice}")
        if len(self._received) < (end := start + max(length, 4)):
            return None
        content = bytes(self._received[:end])
        del self._received[:end]
        framing = StartupFraming() if is_first else StandardFraming()
        try:
            parsed = framing.try_parse(memoryview(content), 0, phase, MessageDirection.FRONTEND)
        except Exception as error:  # The codec raises errors of many kinds for malformed bytes.
            raise Fatal("08P01", f"The message is not valid here: {error}") from error
        if parsed is None:
            raise Fatal("08P01", "The message is shorter than any valid one.")
        return parsed[0]

    def send(self, *messages: Any) -> None:
        """They go out at the next `flush`, or sooner if they are many."""
        for message in messages:
            self.write(message.to_wire())

    def hold(self, *messages: Any) -> None:
        """As `send`, but it never waits for the client, and so cannot fail."""
        self._unsent += b"".join(message.to_wire() for message in messages)

    def write(self, encoded: Buffer) -> None:
        self._unsent += memoryview(encoded)
        if len(self._unsent) > _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        self._wait_until(self._sign_in_by or self._timeout and time.monotonic() + self._timeout)
        self._socket.sendall(unsent)

    def _wait_until(self, deadline: float | None) -> None:
        if deadline and deadline <= time.monotonic():
            raise TimeoutError
        self._socket.settimeout(deadline and max(deadline - time.monotonic(), 1e-3))

    def close(self) -> None:
        self._socket.close()

    def peer(self) -> str:
        return self._peer

    def is_active(self) -> bool:
        if self.is_cancelled or (descriptor := self._socket.fileno()) < 0:
            return False
        poll = select.poll()
        poll.register(descriptor, _HUNG_UP | select.POLLHUP)
        return not poll.poll(0)

    def cancel(self) -> None:
        with suppress(OSError):
            # An SSLSocket's own shutdown would let a thread that is still sending go on in plain text.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
