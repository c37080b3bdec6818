"""The server's capabilities and types, as FlightSql.proto numbers them."""

from pyarrow import flight

import knnsql

from ..clients import SIGNED, ask, command


def test_the_server_names_itself(reader):
    with reader.connect() as con:
        info = con.adbc_get_info()
    assert (info["vendor_name"], info["vendor_version"]) == ("knnsql", knnsql.__version__)


def test_every_fact_about_sql_is_given(writer):
    facts = dict(ask(writer, "CommandGetSqlInfo", "info_name", "value"))
    assert facts.keys() >= set(range(500, 577))
    assert [facts[number] for number in (8, 11, 101, 533, 534, 537, 563, 572)] == [
        1,
        True,
        600_000,
        3,
        3,
        False,
        True,
        True,
    ]
    assert 19 in dict(facts[517])[7]  # INTEGER converts to VARCHAR.


def test_each_fact_has_the_type_that_drivers_cast_it_to(reader):
    with flight.connect(reader.uri) as client:
        info = client.get_flight_info(command("CommandGetSqlInfo", info=[3, 504, 508, 517, 533, 541]), SIGNED)
        values = client.do_get(info.endpoints[0].ticket, SIGNED).read_all()["value"].chunk(0)
    members = "bool_value string_value string_list int32_to_int32_list_map int32_bitmask bigint_value"
    assert [values.type[code].name for code in values.type_codes.to_pylist()] == members.split()


def test_one_type_can_be_asked_for(reader):
    assert ask(reader, "CommandGetXdbcTypeInfo", "type_name", data_type=12) == [("VARCHAR",)]
