"""Record batches in messages, both ways."""

import pyarrow as pa
import pytest
from adbc_driver_flightsql import DatabaseOptions
from pyarrow import flight

from ..clients import SIGNED, command


def test_wide_rows_fit_a_client_with_grpc_s_default_message_size(writer):
    small = {DatabaseOptions.WITH_MAX_MSG_SIZE.value: str(4 * 2**20)}
    rows = writer.rows("SELECT range, repeat('x', 5000) FROM range(4000)", **small)
    assert [number for number, _ in rows] == list(range(4000))


@pytest.mark.slow
def test_a_large_table_is_ingested_in_batches(cursor):
    table = pa.table({"text": ["x" * 500] * 40_000})
    assert cursor.adbc_ingest("large", table.to_reader(max_chunksize=10_000)) == 40_000


def test_an_upload_may_have_dictionaries_and_empty_batches(cursor):
    batches = [pa.record_batch({"c": pa.array(texts, pa.string()).dictionary_encode()}) for texts in ("aba", "", "c")]
    assert cursor.adbc_ingest("letters", pa.Table.from_batches(batches)) == 4
    assert cursor.execute("SELECT string_agg(c, '') FROM letters").fetchall() == [("abac",)]


def test_a_batch_that_is_not_valid_arrow_is_refused(writer):
    invalid = pa.record_batch({"text": pa.array([b"\xff"]).view(pa.string())})
    ingest = command("CommandStatementIngest", table="invalid", definition={"if_not_exist": 1})
    with flight.connect(writer.uri) as client, pytest.raises(pa.ArrowInvalid, match="UTF8") as caught:
        upload, _ = client.do_put(ingest, invalid.schema, SIGNED)
        with upload:
            upload.write(invalid)
    assert "Traceback" not in str(caught.value)
