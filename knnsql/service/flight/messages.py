"""The Flight and Flight SQL messages, declared at import so that no generated code needs one protobuf release."""

from typing import Any

lazy from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory
lazy from google.protobuf.message import DecodeError

from knnsql.errors import Error, require

require("google.protobuf", "serve")

_PACKAGE = "arrow.flight.protocol.sql"
_TABLE = ["string catalog", "string db_schema", "string table"]

# Each message's fields, numbered from 1 in this order, except for FlightData's body.
_MESSAGES = {
    "FlightDescriptor": ["int32 type", "bytes command"],
    "FlightInfo": [
        "bytes schema",
        "FlightDescriptor descriptor",
        "repeated FlightEndpoint endpoints",
        "int64 total_records",
        "int64 total_bytes",
        "bool ordered",
    ],
    "FlightEndpoint": ["Ticket ticket"],
    "Ticket": ["bytes ticket"],
    "SchemaResult": ["bytes schema"],
    "FlightData": ["FlightDescriptor descriptor", "bytes header", "bytes app_metadata", "bytes body"],
    "PutResult": ["bytes app_metadata"],
    "Action": ["string type", "bytes body"],
    "ActionType": ["string type"],
    "Result": ["bytes body"],
    # On the wire, a map is a list of entries, and the value of a session option is text if it is field 1.
    "SessionOptions": ["repeated SessionOption options"],
    "SessionOption": ["string name", "SessionOptionValue value"],
    "SessionOptionValue": ["string text"],
    "SetSessionOptionsResult": ["repeated SessionOptionError errors"],
    "SessionOptionError": ["string name", "Enum reason"],
    "Enum": ["int32 value"],
    "ActionBeginTransactionResult": ["bytes transaction_id"],
    "ActionEndTransactionRequest": ["bytes transaction_id", "int32 action"],
    "CommandStatementQuery": ["string query", "bytes transaction_id"],
    "CommandStatementUpdate": ["string query", "bytes transaction_id"],
    "TicketStatementQuery": ["bytes handle"],
    "ActionCreatePreparedStatementRequest": ["string query", "bytes transaction_id"],
    "ActionCreatePreparedStatementResult": ["bytes handle", "bytes dataset_schema", "bytes parameter_schema"],
    "CommandPreparedStatementQuery": ["bytes handle"],
    "CommandPreparedStatementUpdate": ["bytes handle"],
    "DoPutPreparedStatementResult": ["bytes handle"],
    "DoPutUpdateResult": ["int64 record_count"],
    "TableDefinitionOptions": ["int32 if_not_exist", "int32 if_exists"],
    "CommandStatementIngest": [
        "TableDefinitionOptions definition",
        "string table",
        "string schema",
        "string catalog",
        "bool temporary",
        "bytes transaction_id",
    ],
    "CommandGetSqlInfo": ["repeated uint32 info"],
    "CommandGetXdbcTypeInfo": ["int32 data_type"],
    "CommandGetCatalogs": [],
    "CommandGetDbSchemas": ["string catalog", "string db_schema_pattern"],
    "CommandGetTables": [
        "string catalog",
        "string db_schema_pattern",
        "string table_pattern",
        "repeated string table_types",
        "bool include_schema",
    ],
    "CommandGetTableTypes": [],
    "CommandGetPrimaryKeys": _TABLE,
    "CommandGetExportedKeys": _TABLE,
    "CommandGetImportedKeys": _TABLE,
    "CommandGetCrossReference": [field.replace(" ", f" {side}_") for side in ("pk", "fk") for field in _TABLE],
    # knnsql's own. A handle holds the whole statement, so that the server keeps nothing for an abandoned one.
    "Handle": ["string query", "bytes transaction_id", "bytes parameters", "string result_id"],
}


def _classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="flight_sql.proto", package=_PACKAGE)
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, field in enumerate(fields, 1):
            *repeated, kind, field_name = field.split()
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            number = 1000 if (name, field_name) == ("FlightData", "body") else number
            added = declared.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"{_PACKAGE}.{name}"] for name in _MESSAGES}


_CLASSES = _classes()


def encode(name: str, **fields: Any) -> bytes:
    return _CLASSES[name](**fields).SerializeToString()


def decode(name: str, content: bytes) -> Any:
    try:
        return _CLASSES[name].FromString(content)
    except DecodeError as error:
        raise Error(f"The request's {name} is damaged. Connect with a Flight SQL driver.") from error


def pack(name: str, **fields: Any) -> bytes:
    """A message inside a protobuf Any, which names its type."""
    wrapped = any_pb2.Any(type_url=f"type.googleapis.com/{_PACKAGE}.{name}", value=encode(name, **fields))
    return wrapped.SerializeToString()


def unpack(content: bytes) -> tuple[str, Any]:
    """The type name and the message inside a protobuf Any."""
    try:
        wrapped = any_pb2.Any.FromString(content)
    except DecodeError:
        wrapped = any_pb2.Any()
    name = wrapped.type_url.rpartition(".")[2]
    if name not in _CLASSES:
        raise Error(f"{name or 'This request'} is not one that this server knows. Send SQL with a Flight SQL driver.")
    return name, decode(name, wrapped.value)
