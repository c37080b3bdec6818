"""Flight SQL's calls, each passed to the code that answers it.

A client first asks for a request's FlightInfo and then fetches its ticket. A lone query runs when it is fetched, and
streams. Anything else runs at the first call, since a driver need not fetch, and its result is held for the second.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection
from pyarrow import flight

from knnsql.errors import Error
from knnsql.service import about, catalogue, protocol, rules, running
from knnsql.service.access import Handshake, Settings, TokenCheck
from knnsql.service.engine import Engine
from knnsql.service.sandbox import for_client

REQUEST_BYTES = 2 * 2**20
"""A statement with its parameters. It travels back in tickets, which must fit in a client's 4 MiB."""
UPLOAD_BYTES = 64 * 2**20
"""One batch of an ingest or of an update's parameters."""
HELD_SECONDS = 60
ALL_HELD_BYTES = 4 * running.HELD_BYTES
"""Beyond this, the results that have waited longest make room."""

_DESCRIBING = {*catalogue.ANSWERS, "CommandGetSqlInfo", "CommandGetXdbcTypeInfo"}


def _plainly_failing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapped(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            raise for_client(error) from None

    return wrapped


class Server(flight.FlightServerBase):
    """Serves a database from the moment it is made. It locks the database's settings for good."""

    def __init__(self, con: DuckDBPyConnection, settings: Settings) -> None:
        certificates = settings.certificates()
        settings.check_port()
        self.settings = settings
        self.engine = Engine(con, settings)
        self._held: dict[str, tuple[float, pa.Table]] = {}
        self._held_bytes = 0
        self._held_lock = threading.Lock()
        super().__init__(
            settings.address(settings.port),
            auth_handler=Handshake(),
            tls_certificates=certificates,
            middleware={"token": TokenCheck(settings.token)},
        )

    def stop(self, patience: float = 1.0) -> bool:
        """Stop every running request and stop listening. Returns False if some client is still holding on."""
        closer = threading.Thread(target=self.shutdown, name="shutdown", daemon=True)
        closer.start()
        ended = self.engine.close(patience)
        closer.join(patience / 2)
        return ended and not closer.is_alive()

    @_plainly_failing
    def get_flight_info(self, context: Any, descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
        kind, request = _unpacked(descriptor.command)
        if kind in _DESCRIBING:
            result = self._described(context, kind, request)
            ticket, schema = self._hold(result), result.schema
        else:
            ticket, schema = self._begin(context, *_statement(kind, request))
        return flight.FlightInfo(schema, descriptor, [flight.FlightEndpoint(ticket, [])], -1, -1, ordered=True)

    @_plainly_failing
    def get_schema(self, context: Any, descriptor: flight.FlightDescriptor) -> flight.SchemaResult:
        kind, request = _unpacked(descriptor.command)
        if kind in _DESCRIBING:
            return flight.SchemaResult(self._described(context, kind, request).schema)
        return flight.SchemaResult(self._schemas(context, _statement(kind, request)[0])[0])

    @_plainly_failing
    def do_get(self, context: Any, ticket: flight.Ticket) -> flight.FlightDataStream:
        kind, request = _unpacked(ticket.ticket)
        if held := kind == "TicketStatementQuery" and protocol.decode("Handle", request.handle).held:
            with self._held_lock:
                result = self._release(held) if held in self._held else None
            if result is None:
                raise Error(f"The request ran, but its result is gone. Fetch it once, within {HELD_SECONDS} seconds.")
            batches = (piece for batch in result.combine_chunks().to_batches() for piece in running.pieces(batch))
            return flight.GeneratorStream(result.schema, batches)
        rows = running.stream(self.engine, context, *_statement(kind, request))
        return flight.GeneratorStream(next(rows), rows)

    @_plainly_failing
    def do_put(self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        kind, request = _unpacked(descriptor.command)
        if kind == "CommandPreparedStatementQuery":
            parameters = _small_table(reader)
            handle = _handle(_statement(kind, request)[0], parameters)
            writer.write(pa.py_buffer(protocol.encode("DoPutPreparedStatementResult", handle=handle)))
            return
        if kind == "CommandStatementIngest":
            with self.engine.call(context, f"ingest into {request.table}") as call:
                if not self.settings.write:
                    raise rules.needs_write("to ingest rows")
                running.ingest(call, request, pa.RecordBatchReader.from_batches(reader.schema, _batches(reader)))
        else:
            sql, _ = _statement(kind, request)
            with self.engine.call(context, sql) as call:
                running.execute(call, running.parsed(call, sql, self.settings.write), _batches(reader))
        writer.write(pa.py_buffer(protocol.encode("DoPutUpdateResult", record_count=call.rows)))

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [("CreatePreparedStatement", "Prepare a statement."), ("ClosePreparedStatement", "Let one go.")]

    @_plainly_failing
    def do_action(self, context: Any, action: flight.Action) -> list[bytes]:
        if action.type == "ClosePreparedStatement":
            return []
        if action.type in ("CloseSession", "GetSessionOptions"):
            return [b""]  # There are no sessions, and these are the bytes of a reply with nothing to say.
        if action.type != "CreatePreparedStatement":
            raise Error(f"This server has no action {action.type!r}. It keeps no sessions, and each request commits.")
        sql, _ = _statement(*_unpacked(action.body.to_pybytes()))
        columns, parameters = (schema.serialize().to_pybytes() for schema in self._schemas(context, sql))
        return [
            protocol.pack(
                "ActionCreatePreparedStatementResult",
                handle=_handle(sql, None),
                dataset_schema=columns,
                parameter_schema=parameters,
            )
        ]

    def _begin(self, context: Any, sql: str, parameters: pa.Table | None) -> tuple[bytes, pa.Schema | None]:
        """The ticket for a request, and its schema if that is known yet."""
        with self.engine.call(context, sql) as call:
            script = running.parsed(call, sql, self.settings.write)
            if script[0].named_parameters and parameters is None:
                raise Error("The statement has parameters, but no values came with it. Prepare it and bind them.")
            if rules.is_plain_query(script) and (parameters is None or len(parameters) == 1):
                call.logged = False
                return protocol.pack("TicketStatementQuery", handle=_handle(sql, parameters)), None
            result = running.execute(call, script, [parameters])
        return self._hold(result), result.schema

    def _schemas(self, context: Any, sql: str) -> tuple[pa.Schema, pa.Schema]:
        """A statement's columns and parameters. DuckDB does not tell the parameters' types, and takes any."""
        with self.engine.call(context, sql) as call:
            call.logged = False
            script = running.parsed(call, sql, self.settings.write)
            names = sorted(script[0].named_parameters, key=lambda name: (int(name) if name.isdigit() else 0, name))
            return running.result_schema(call, script), pa.schema([(name, pa.string()) for name in names])

    def _described(self, context: Any, kind: str, request: Any) -> pa.Table:
        with self.engine.call(context, kind) as call:
            call.logged = False
            if kind == "CommandGetSqlInfo":
                return about.sql_info(call.cursor, request, self.settings)
            if kind == "CommandGetXdbcTypeInfo":
                return about.type_info(request)
            return catalogue.answer(call.cursor, kind, request)

    def _hold(self, result: pa.Table) -> bytes:
        name, now = secrets.token_hex(16), time.monotonic()
        with self._held_lock:
            self._held_bytes += result.nbytes
            while self._held:
                oldest, (since, _) = next(iter(self._held.items()))
                if since >= now - HELD_SECONDS and self._held_bytes <= ALL_HELD_BYTES:
                    break
                self._release(oldest)
            self._held[name] = now, result
        return protocol.pack("TicketStatementQuery", handle=protocol.encode("Handle", held=name))

    def _release(self, name: str) -> pa.Table:
        _, result = self._held.pop(name)
        self._held_bytes -= result.nbytes
        return result


def _unpacked(content: bytes | None) -> tuple[str, Any]:
    # The slack is for the wrapping that a request gains on its way into a ticket.
    _check_size("The request", len(content or b"") - 1024, REQUEST_BYTES)
    return protocol.unpack(content)


def _statement(kind: str, request: Any) -> tuple[str, pa.Table | None]:
    """The SQL and any bound parameters of a request, which holds either the SQL or a handle."""
    if hasattr(request, "handle"):
        request = protocol.decode("Handle", request.handle)
    if not isinstance(getattr(request, "query", None), str):
        raise Error(f"{kind} holds no SQL in UTF-8, so it does not belong in this call. Use a Flight SQL driver.")
    bound = getattr(request, "parameters", b"")
    return request.query, protocol.table_from(bound) if bound else None


def _handle(sql: str, parameters: pa.Table | None) -> bytes:
    bound = b"" if parameters is None or not parameters.num_columns else protocol.table_bytes(parameters)
    handle = protocol.encode("Handle", query=sql, parameters=bound)
    _check_size("The statement with its parameters", len(handle), REQUEST_BYTES)
    return handle


def _batches(reader: Any) -> Iterator[pa.RecordBatch]:
    for chunk in reader:
        if chunk.data is not None:
            _check_size("A batch of rows", chunk.data.nbytes, UPLOAD_BYTES)
            chunk.data.validate(full=True)
            yield chunk.data


def _small_table(reader: Any) -> pa.Table | None:
    batches, size = [], 0
    for batch in _batches(reader):
        batches.append(batch)
        size += batch.nbytes
        _check_size("The statement with its parameters", size, REQUEST_BYTES)
    return pa.Table.from_batches(batches) if batches else None


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise Error(f"{what} is over the limit of {limit >> 20} MiB. Send rows by bulk ingest, in smaller batches.")
