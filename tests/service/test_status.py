"""The status code and the words of an error."""

import pyarrow as pa
import pytest
from programs import TOKEN
from pyarrow import flight

from .clients import SIGNED, command, refused


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("FROM knn_use('risk')", r"UNAUTHORIZED.*refuses knn_use\(\)"),
        ("FROM knn_predict('{home}/applicants.csv')", "UNAUTHORIZED.*--allow-dir"),
        ("CALL enable_profiling()", "UNAUTHORIZED.*server's settings"),
        ("BEGIN", "INVALID_ARGUMENT.*one request"),
        ("FROM knn_predict('applicants', modle := 'risk')", "INVALID_ARGUMENT.*Did you mean 'model'"),
        ("FROM knn_outliers('risk')", "INVALID_ARGUMENT.*model := 'risk'"),
        ("SELEC 1", "INVALID_ARGUMENT.*syntax error"),
        ("SELECT nothing FROM borrowers", "INVALID_ARGUMENT.*nothing"),
        ("SELECT knn_classify(42, 34, 7)", r"INVALID_ARGUMENT: \[FlightSQL\] k is 7"),
        (
            "FROM knn_predict('applicants', model := 'rusk')",
            r"INVALID_ARGUMENT: \[FlightSQL\] There is no model 'rusk'",
        ),
    ],
)
def test_an_error_has_its_own_code_and_words(reader, home, sql, words):
    refused(reader, sql.format(home=home), f"^{words}", token=TOKEN)


def test_an_error_of_ours_in_the_middle_of_a_stream_is_unwrapped(reader):
    late = "SELECT knn_classify(42, 34, if(range < 300000, 3, 7)) FROM range(400000)"
    with flight.connect(reader.uri) as client, pytest.raises(pa.ArrowInvalid, match="with message: k is 7"):
        [endpoint] = client.get_flight_info(command("CommandStatementQuery", query=late), SIGNED).endpoints
        client.do_get(endpoint.ticket, SIGNED).read_all()
