"""Arrow record batches to and from FlightData messages, and from the bytes in a handle."""

import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from knnsql.service.flight.messages import encode

BATCH_BYTES = 2 * 2**20
"""Half of the 4 MiB that a gRPC client accepts in one message by default."""
_BODY_TAG = b"\xc2\x3e"  # FlightData's field 1000, of bytes


def flight_data(item: pa.Schema | pa.RecordBatch) -> Iterator[bytes]:
    """The messages that carry a schema or a batch. A large batch is split, and none may have a dictionary."""
    if isinstance(item, pa.RecordBatch) and len(item) > 1 and item.nbytes > BATCH_BYTES:
        yield from flight_data(item.slice(0, len(item) // 2))
        yield from flight_data(item.slice(len(item) // 2))
        return
    message = pa.ipc.read_message(item.serialize())
    header, body = encode("FlightData", header=message.metadata.to_pybytes()), message.body or b""
    # The body is appended by hand, with its length as a five-byte varint, because protobuf would copy it three times.
    length = bytes(len(body) >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))
    yield b"".join([header, _BODY_TAG, length, body])


def read_upload(messages: Iterable[Any]) -> pa.RecordBatchReader:
    """The batches in a client's FlightData messages, each validated. An upload without even a schema has none."""
    reader = pa.ipc.open_stream(_UploadFile(messages))
    return pa.RecordBatchReader.from_batches(reader.schema, map(_validated, reader))


class _UploadFile:
    """FlightData messages as a file in Arrow's stream format, which pyarrow can read."""

    closed = False

    def __init__(self, messages: Iterable[Any]) -> None:
        self._parts = (io.BytesIO(part) for message in messages if message.header for part in _framed(message))
        self._part = next(self._parts, None) or io.BytesIO(pa.schema([]).serialize())

    def read(self, size: int) -> bytes:
        while not (content := self._part.read(size)) and size and (part := next(self._parts, None)):
            self._part = part
        return content


def batches_from(content: bytes) -> list[pa.RecordBatch]:
    """The batches in a handle, which a client may have changed."""
    return list(map(_validated, pa.ipc.open_stream(content))) if content else []


def _framed(message: Any) -> tuple[bytes, bytes]:
    header = message.header + bytes(-len(message.header) % 8)
    return struct.pack("<ii", -1, len(header)) + header, message.body


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    return batch
