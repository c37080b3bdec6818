"""The listener: it limits connections, signs clients in, and passes on their requests to cancel."""

import hmac
import secrets
import socket
import threading
import time
from contextlib import closing, suppress

from duckdb import DuckDBPyConnection
from pygwire import messages as pg
from pygwire.constants import ConnectionPhase
from scramp import ScramException, ScramMechanism

from knnsql.service.config import ServerConfig
from knnsql.service.pool import CursorPool
from knnsql.service.postgres import errors
from knnsql.service.postgres.errors import Fatal
from knnsql.service.postgres.session import Session
from knnsql.service.postgres.settings import REPORTED, Settings
from knnsql.service.postgres.wire import Wire

# Past this many clients that have not signed in, the one that has waited longest is dropped.
MOST_SIGNING_IN = 128
_PROTOCOL = 3 << 16
_SCRAM = ScramMechanism("SCRAM-SHA-256")


class Server:
    """Serves from the moment it is made, with a thread for each client."""

    def __init__(self, con: DuckDBPyConnection, pool: CursorPool, config: ServerConfig) -> None:
        self._pool, self._config = pool, config
        [(database, self._time_zone)] = con.execute("SELECT current_database(), current_setting('TimeZone')").fetchall()
        self._credentials, self._tls = _SCRAM.make_auth_info(config.token), config.tls_context()
        self._signing_in: dict[Wire, None] = {}
        self._sessions: dict[int, tuple[bytes, Session]] = {}  # by process id, with the key that cancels
        self._lock = threading.Lock()
        self._listener = config.listen(config.pg_port or 0, "--pg-port")
        self.uri = f"postgresql://{config.address(self._listener.getsockname()[1])}/{database}"
        threading.Thread(target=self._accept, name="postgres", daemon=True).start()

    def stop(self) -> None:
        """Stop listening. Closing the pool stops the running statements."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                wire = Wire(self._listener.accept()[0], self._config.timeout)
            except OSError:  # The client has left, or the process is out of descriptors.
                time.sleep(0.01)
                continue
            with self._lock:
                self._signing_in[wire] = None
                if len(self._signing_in) > MOST_SIGNING_IN:
                    del self._signing_in[oldest := next(iter(self._signing_in))]
                    oldest.cancel()
            threading.Thread(target=self._serve, args=[wire], name="client", daemon=True).start()

    def _serve(self, wire: Wire) -> None:
        with closing(wire), suppress(OSError):
            try:
                try:
                    startup = self._start(wire)
                finally:
                    with self._lock:
                        self._signing_in.pop(wire, None)
                if startup is not None:
                    self._run_session(wire, startup)
            except Fatal as error:
                wire.send(errors.response(error))
                wire.flush()

    def _start(self, wire: Wire) -> dict[str, str] | None:
        """Returns the client's startup parameters, or None if it came only to cancel another's statement."""
        is_secure = False
        while isinstance(message := wire.receive(ConnectionPhase.STARTUP), pg.SSLRequest | pg.GSSEncRequest):
            context = self._tls if isinstance(message, pg.SSLRequest) and not is_secure else None
            wire.send(pg.SSLResponse(accepted=context is not None))
            wire.flush()
            if context:
                wire.start_tls(context)
                is_secure = True
        if isinstance(message, pg.CancelRequest):
            key, session = self._sessions.get(message.process_id, (b"", None))
            if session and hmac.compare_digest(key, message.secret_key):
                session.cancel()
            return None
        if self._tls and not is_secure:
            raise Fatal("28000", "This server needs TLS. Connect with sslmode=verify-full, or sslmode=require.")
        extensions = [name for name in message.params if name.startswith("_pq_.")]
        if extensions or message.protocol_version != _PROTOCOL:
            wire.send(pg.NegotiateProtocolVersion(newest_minor=_PROTOCOL, unrecognized=extensions))
        self._check_password(wire)
        return message.params

    def _check_password(self, wire: Wire) -> None:
        def reply(challenge: object, phase: ConnectionPhase, expected: type) -> str:
            wire.send(challenge)
            wire.flush()
            if not isinstance(message := wire.receive(phase), expected):
                raise ConnectionResetError
            return message.data.decode()  # type: ignore[attr-defined]

        exchange = _SCRAM.make_server(lambda user: self._credentials)
        try:
            offer = pg.AuthenticationSASL(mechanisms=[_SCRAM.name])
            first = reply(offer, ConnectionPhase.AUTHENTICATING_SASL_INITIAL, pg.SASLInitialResponse)
            # libpq leaves the user's name empty, which scramp refuses. The proof is still of what the client sent.
            exchange.set_client_first(first.replace(",n=,", ",n=any,", 1))
            exchange.client_first_bare = first.split(",", 2)[2]
            challenge = pg.AuthenticationSASLContinue(data=exchange.get_server_first().encode())
            exchange.set_client_final(reply(challenge, ConnectionPhase.AUTHENTICATING_SASL_CONTINUE, pg.SASLResponse))
        except (ScramException, ValueError) as error:
            advice = "Use the server's KNNSQL_TOKEN, or the one that it printed when it started."
            raise Fatal("28P01", f"The password is wrong. {advice}") from error
        wire.send(pg.AuthenticationSASLFinal(data=exchange.get_server_final().encode()))
        wire.signed_in()

    def _run_session(self, wire: Wire, startup: dict[str, str]) -> None:
        is_jdbc = startup.get("DateStyle") == "ISO" and "TimeZone" in startup  # It always sends these, spelled so.
        session, key = Session(wire, self._pool, Settings(self._time_zone), is_jdbc), secrets.token_bytes(4)
        with self._lock:
            if len(self._sessions) >= (most := self._config.max_connections):
                raise Fatal("53300", f"The server's --max-connections of {most} are all in use. Try again later.")
            while (process_id := secrets.randbits(31)) in self._sessions:
                pass
            self._sessions[process_id] = key, session
        try:
            reported = REPORTED | {"TimeZone": self._time_zone}
            wire.send(pg.AuthenticationOk(), *(pg.ParameterStatus(*setting) for setting in reported.items()))
            wire.send(pg.BackendKeyData(process_id, key))
            session.serve()
        finally:
            del self._sessions[process_id]
