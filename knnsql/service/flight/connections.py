"""Each connection's open transaction, for the requests that do not name it: an ingest, or a reused prepared statement.

Drivers adopt the bearer token of any response, so the server appends an id to it. But ADBC adopts the token of a
streaming call on another thread, late and in any order. So the id stands for the connection and never changes, and the
server keeps the transaction. A driver gets its id as it connects, from one of two calls whose token it waits for:
the handshake, or GetSqlInfo.
"""

import secrets
import threading
from collections import OrderedDict

from knnsql.service.flight.transport import Client
from knnsql.service.status import StatusError

REMEMBERED = 100_000


class Connections:
    def __init__(self) -> None:
        # By connection id: the open transaction's id, which is empty under autocommit. A connection that began one
        # before it had an id is also here by its address. The least recently used come first.
        self._transactions: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.RLock()

    def greet(self, client: Client) -> None:
        """Send a client that may be connecting its token, with an id if it needs one."""
        with self._lock:
            # An id from another address was copied with the token, and two connections must not share one.
            is_own = client.connection_id.partition("@")[2] == client.context.peer()
            # A transaction at the address of a client with no id may be that of an earlier one that had its port.
            if not client.connection_id or (not is_own and self.transaction(client) == b""):
                self._identify(client)
        client.send_bearer()

    def begin(self, client: Client, transaction_id: bytes) -> None:
        with self._lock:
            if not client.connection_id:
                self._remember(client.context.peer(), transaction_id)
                self._identify(client)
            self._remember(client.connection_id, transaction_id)
        client.send_bearer()

    def end(self, client: Client, transaction_id: bytes) -> None:
        with self._lock:
            for key in client.connection_id, client.context.peer():
                if self._transactions.get(key) == transaction_id:
                    self._remember(key, b"")

    def transaction(self, client: Client) -> bytes | None:
        """The id of the client's transaction. It is empty under autocommit, and None if the server cannot tell."""
        with self._lock:
            if not client.connection_id:
                # Behind a proxy, clients share an address, so that alone does not say whose the transaction is.
                return None if self._transactions.get(client.context.peer()) else b""
            if client.connection_id in self._transactions:
                self._transactions.move_to_end(client.connection_id)
            return self._transactions.get(client.connection_id)

    def _identify(self, client: Client) -> None:
        client.connection_id = f"{secrets.token_hex(16)}@{client.context.peer()}"
        self._remember(client.connection_id, b"")

    def _remember(self, key: str, transaction_id: bytes) -> None:
        self._transactions[key] = transaction_id
        self._transactions.move_to_end(key)
        if len(self._transactions) > REMEMBERED:
            self._transactions.popitem(last=False)


def in_doubt() -> StatusError:
    return StatusError(
        "ABORTED",
        "This write names no transaction, and the server cannot tell whether its connection has one open, so nothing "
        "was written. The server may have restarted. Connect again, or name the transaction in the request.",
    )
