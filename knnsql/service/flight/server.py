"""Flight SQL's methods and actions, each passed to the code that answers it.

A client first asks for a request's FlightInfo and then fetches its ticket. A single query runs when it is fetched, and
streams. Anything else runs at the first call, since a driver need not fetch, and its result is stored for the second.
"""

import threading
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation

from knnsql.errors import Error
from knnsql.service import execution
from knnsql.service.calls import REQUEST_BYTES
from knnsql.service.config import ServerConfig
from knnsql.service.conversion import sendable
from knnsql.service.flight import catalog, ipc, sql_info, transport
from knnsql.service.flight.connections import Connections, in_doubt
from knnsql.service.flight.ingest import ingest
from knnsql.service.flight.messages import decode, encode, pack, unpack
from knnsql.service.flight.results import ResultStore
from knnsql.service.flight.transport import Client
from knnsql.service.pool import CursorPool
from knnsql.service.status import StatusError
from knnsql.store import statements

_METADATA = {*catalog.COLUMNS, "CommandGetSqlInfo", "CommandGetXdbcTypeInfo"}
_COMMIT, _ROLLBACK = 1, 2
_INVALID_NAME, _INVALID_VALUE = 1, 2
_CLOSED = 1


class Server:
    """Serves from the moment it is made."""

    def __init__(self, con: DuckDBPyConnection, pool: CursorPool, config: ServerConfig) -> None:
        [(database, schema)] = con.execute("SELECT current_database(), current_schema()").fetchall()
        self._session_options = {"catalog": database, "schema": schema}
        self._config, self._pool, self._results = config, pool, ResultStore()
        self._connections = Connections()
        self._actions = {
            "CreatePreparedStatement": self._prepare,
            "ClosePreparedStatement": lambda client, body: None,
            "BeginTransaction": self._begin_transaction,
            "EndTransaction": self._end_transaction,
            "GetSessionOptions": self._get_session_options,
            "SetSessionOptions": self._set_session_options,
            "CloseSession": self._close_session,
        }
        methods: dict[str, transport.Method] = {
            "GetFlightInfo": self._get_flight_info,
            "GetSchema": self._get_schema,
            "Handshake": self._handshake,
            "ListFlights": lambda client, requests: [],
            "ListActions": lambda client, requests: [encode("ActionType", type=name) for name in self._actions],
            "DoGet": self._do_get,
            "DoPut": self._do_put,
            "DoAction": self._do_action,
        }
        self._grpc, self.uri = transport.listen(config, methods)

    def stop(self, seconds: float) -> threading.Event:
        """Stop listening, and end the calls that take longer than this. The event is set once all have ended."""
        return self._grpc.stop(grace=seconds)

    def _handshake(self, client: Client, requests: Iterator[bytes]) -> list[bytes]:
        self._connections.greet(client)
        return []

    def _get_flight_info(self, client: Client, requests: Iterator[bytes]) -> Iterator[bytes]:
        descriptor = decode("FlightDescriptor", next(requests, b""))
        kind, request = _unpack(descriptor.command)
        if kind == "CommandGetSqlInfo":
            self._connections.greet(client)
        if kind in _METADATA:
            result = self._metadata(client, kind, request)
        else:
            handle = self._handle(client, kind, request)
            result = self._run_unless_query(client, handle)
        if result is None:
            schema, ticket = b"", handle.SerializeToString()
        else:
            schema, ticket = _schema_bytes(result.schema), encode("Handle", result_id=self._results.put(result))
        endpoints = [{"ticket": {"ticket": pack("TicketStatementQuery", handle=ticket)}}]
        totals = {"total_records": -1, "total_bytes": -1}
        yield encode("FlightInfo", schema=schema, descriptor=descriptor, endpoints=endpoints, ordered=True, **totals)

    def _get_schema(self, client: Client, requests: Iterator[bytes]) -> Iterator[bytes]:
        kind, request = _unpack(decode("FlightDescriptor", next(requests, b"")).command)
        if kind in _METADATA:
            schema = _schema_bytes(self._metadata(client, kind, request).schema)
        else:
            schema, _ = self._schemas(client, self._handle(client, kind, request))
        yield encode("SchemaResult", schema=schema)

    def _do_get(self, client: Client, requests: Iterator[bytes]) -> Iterator[bytes]:
        handle = self._handle(client, *_unpack(decode("Ticket", next(requests, b"")).ticket))
        if handle.result_id:
            result = self._results.take(handle.result_id)
            yield from chain.from_iterable(map(ipc.flight_data, [result.schema, *result.combine_chunks().to_batches()]))
            return
        with self._pool.call(client.context, handle.query, handle.transaction_id) as call:
            script = execution.parse(call, handle.query)
            if not statements.is_plain_query(script):
                raise Error("This ticket is not for a query. Use the ticket that the server gave out.")
            values = next(execution.parameter_rows(call, script[0], ipc.batches_from(handle.parameters)), None)
            with closing(execution.stream(call, script[0], values)) as items:
                yield from chain.from_iterable(map(ipc.flight_data, items))

    def _do_put(self, client: Client, requests: Iterator[bytes]) -> list[bytes]:
        first = decode("FlightData", next(requests, b""))
        kind, request = _unpack(first.descriptor.command)
        upload = chain([first], (decode("FlightData", message) for message in requests))
        if kind == "CommandPreparedStatementQuery":
            handle = self._handle(client, kind, request)
            handle.parameters = _parameter_bytes(ipc.read_upload(upload))
            _check_size(handle.ByteSize())
            result = encode("DoPutPreparedStatementResult", handle=handle.SerializeToString())
            return [encode("PutResult", app_metadata=result)]
        if kind == "CommandStatementIngest":
            # ADBC leaves the transaction out of an ingest.
            if (transaction_id := request.transaction_id or self._connections.transaction(client)) is None:
                raise in_doubt()
            with self._pool.call(client.context, f"ingest into {request.table}", transaction_id) as call:
                ingest(call, request, upload)
        else:
            handle = self._handle(client, kind, request)
            with self._pool.call(client.context, handle.query, handle.transaction_id) as call:
                script = execution.parse(call, handle.query)
                parameters = ipc.read_upload(upload) if script[0].named_parameters else ()
                execution.execute(call, script, execution.parameter_rows(call, script[0], parameters))
        return [encode("PutResult", app_metadata=encode("DoPutUpdateResult", record_count=call.rows))]

    def _do_action(self, client: Client, requests: Iterator[bytes]) -> list[bytes]:
        action = decode("Action", next(requests, b""))
        if action.type not in self._actions:
            raise StatusError("UNIMPLEMENTED", f"This server has no action {action.type!r}. See ListActions.")
        body = self._actions[action.type](client, action.body)
        return [] if body is None else [encode("Result", body=body)]

    def _prepare(self, client: Client, body: bytes) -> bytes:
        handle = self._handle(client, *_unpack(body))
        _check_size(handle.ByteSize())
        columns, parameters = self._schemas(client, handle)
        schemas = {"dataset_schema": columns, "parameter_schema": parameters}
        return pack("ActionCreatePreparedStatementResult", handle=handle.SerializeToString(), **schemas)

    def _begin_transaction(self, client: Client, body: bytes) -> bytes:
        transaction_id = self._pool.begin()
        self._connections.begin(client, transaction_id)
        return pack("ActionBeginTransactionResult", transaction_id=transaction_id)

    def _end_transaction(self, client: Client, body: bytes) -> None:
        kind, request = _unpack(body)
        if kind != "ActionEndTransactionRequest" or request.action not in (_COMMIT, _ROLLBACK):
            raise Error("EndTransaction must say whether to commit or to roll back. Use a Flight SQL driver.")
        self._pool.end(client.context, request.transaction_id, commit=request.action == _COMMIT)
        self._connections.end(client, request.transaction_id)

    def _get_session_options(self, client: Client, body: bytes) -> bytes:
        options = [{"name": name, "value": {"text": text}} for name, text in self._session_options.items()]
        return encode("SessionOptions", options=options)

    def _set_session_options(self, client: Client, body: bytes) -> bytes:
        """Every client has the same catalog and schema, so an option can only be set to the value that it has."""
        errors = []
        for option in decode("SessionOptions", body).options:
            current = self._session_options.get(option.name)
            if current is None or option.value.text.lower() not in (current.lower(), ""):
                errors.append({"name": option.name, "reason": {"value": _INVALID_VALUE if current else _INVALID_NAME}})
        return encode("SetSessionOptionsResult", errors=errors)

    def _close_session(self, client: Client, body: bytes) -> bytes:
        if transaction_id := self._connections.transaction(client):
            self._pool.end(client.context, transaction_id, commit=False)
        return encode("Enum", value=_CLOSED)

    def _handle(self, client: Client, kind: str, request: Any) -> Any:
        """The statement of a request, which holds either SQL or a handle."""
        handle = decode("Handle", getattr(request, "handle", b""))
        if hasattr(request, "query"):
            handle = decode("Handle", request.SerializeToString())
        elif not hasattr(request, "handle"):
            raise Error(f"{kind} holds no SQL, so it does not belong in this call. Use a Flight SQL driver.")
        if not isinstance(handle.query, str):
            raise Error("The SQL is not valid UTF-8. Send it in that encoding.")
        if kind.startswith("CommandPrepared") and not self._pool.is_open(handle.transaction_id):
            # ADBC goes on using a prepared statement after a commit, or after autocommit is turned off, and means
            # the transaction that its connection has now.
            current = self._connections.transaction(client)
            if current is None:
                with self._pool.call(client.context, handle.query, quiet=True) as call:
                    if not statements.is_plain_query(execution.parse(call, handle.query)):
                        raise in_doubt()
            handle.transaction_id = current or handle.transaction_id
        return handle

    def _run_unless_query(self, client: Client, handle: Any) -> pa.Table | None:
        """A request's result, or None if it is a single query that can wait until it is fetched."""
        with self._pool.call(client.context, handle.query, handle.transaction_id, quiet=True) as call:
            script = execution.parse(call, handle.query)
            parameters = ipc.batches_from(handle.parameters)
            if script[0].named_parameters and not handle.parameters:
                raise Error("The statement has parameters, but no values came with it. Prepare it and bind them.")
            if statements.is_plain_query(script) and (not handle.parameters or sum(map(len, parameters)) == 1):
                return None
            return execution.execute(call, script, execution.parameter_rows(call, script[0], parameters))

    def _schemas(self, client: Client, handle: Any) -> tuple[bytes, bytes]:
        """A statement's columns and parameters. DuckDB does not tell the parameters' types, and takes any."""
        with self._pool.call(client.context, handle.query, quiet=True) as call:
            script = execution.parse(call, handle.query)
        # Binding may fail for lack of the parameters' values, and that must not abort the client's transaction.
        is_complete = statements.is_plain_query(script) and not script[0].named_parameters
        transaction_id = handle.transaction_id if is_complete else b""
        with self._pool.call(client.context, handle.query, transaction_id, quiet=True) as call:
            values = dict.fromkeys(script[-1].named_parameters) or None
            columns = execution.unrun(call, script, values, is_complete, _schema_of)
        if columns is None:
            # Drivers take a schema with no columns for an update, so unknown columns are one of type null.
            columns = pa.schema([("result", pa.null())] * statements.gives_rows(script[-1]))
        names = sorted(script[0].named_parameters, key=lambda name: (int(name) if name.isdigit() else 0, name))
        return _schema_bytes(columns), _schema_bytes(pa.schema([(name, pa.string()) for name in names]))

    def _metadata(self, client: Client, kind: str, request: Any) -> pa.Table:
        """These commands name no transaction, but a client expects to see the tables that its own has made."""
        transaction_id = self._connections.transaction(client) if kind in catalog.COLUMNS else None
        with self._pool.call(client.context, kind, transaction_id or b"", quiet=True) as call:
            if kind == "CommandGetSqlInfo":
                return sql_info.sql_info(call.cursor, request, self._config)
            if kind == "CommandGetXdbcTypeInfo":
                return sql_info.type_info(request)
            return catalog.answer(call.cursor, kind, request)


def _unpack(content: bytes) -> tuple[str, Any]:
    _check_size(len(content) - 1024)  # The slack is for the wrapping that a request gains on its way into a ticket.
    return unpack(content)


def _schema_of(relation: DuckDBPyRelation) -> pa.Schema:
    return sendable(relation).limit(0).to_arrow_table().schema


def _schema_bytes(schema: pa.Schema) -> bytes:
    return schema.serialize().to_pybytes()


def _parameter_bytes(reader: pa.RecordBatchReader) -> bytes:
    """Parameters in Arrow's stream format, for a handle to hold, or nothing if the client sent none."""
    sink, batches = pa.BufferOutputStream(), 0
    with pa.ipc.new_stream(sink, reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)
            batches += 1
            _check_size(sink.tell())
    return sink.getvalue().to_pybytes() if batches and reader.schema.names else b""


def _check_size(size: int) -> None:
    if size > REQUEST_BYTES:
        problem = f"The statement with its parameters is over the limit of {REQUEST_BYTES >> 20} MiB."
        raise StatusError("RESOURCE_EXHAUSTED", f"{problem} Send rows by bulk ingest.")
