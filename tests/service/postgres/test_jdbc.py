"""PostgreSQL's JDBC driver. Client.java runs once, and the tests read what it printed."""

import subprocess
from pathlib import Path

import pytest
from programs import TOKEN

from .catalog_samples import PREDICTION, TABLES

pytestmark = pytest.mark.drivers


@pytest.fixture(scope="module")
def answers(samples):
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", "/usr/share/java/postgresql.jar"]
    arguments = [f"jdbc:postgresql://127.0.0.1:{samples.pg_port}/anything", TOKEN, PREDICTION.format("?", "?")]
    program = Path(__file__).with_name("Client.java")
    done = subprocess.run([*java, program, *arguments], capture_output=True, text=True, timeout=80)
    assert done.returncode == 0, done.stderr
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


EXPECTED = {
    "wrong password": "28P01",
    "schemas": "archive,main,pg_catalog",
    "tables": ",".join(TABLES),
    "pattern": "large_loans|VIEW",
    "comment": "Money lent",
    "columns": "id|int8|NO,branch|int4|YES,amount|numeric|YES,Paid On|timestamptz|YES,rates|_float8|YES",
    "amount": "9|100|In euros",
    "primary key": "year|1,id|2",
    "foreign key": "branch|branches",
    "indexes": "loans_id_pkey|id,by_amount|amount,by_amount|Paid On",
    "longest name": "63",
    "predictions": ",".join(["Yes", "No"] * 4),
    "repeated": f"[{2**40 + 1}, 0.1, -12.50, 2024-02-29, 1999-12-31 23:59:58.5, [1, 2], it's]",
    "date": "2024-02-29|2024-02-29 +01",
    "fetched": str(sum(range(250))),
    "batch": "[1, 1, 1]",
    "written": "1|city 1,2|city 2,3|city 3",
    "rolled back": "0",
    "error": "42P01 ERROR: Catalog Error: Table with name nowhere does not exist!",
}


@pytest.mark.parametrize("topic", EXPECTED)
def test_the_answer(answers, topic):
    assert answers[topic] == EXPECTED[topic]


def test_a_repeated_statement_turns_to_binary(answers):
    assert (answers["format 0"], answers["format 7"]) == ("0", "1")


def test_lists_types_and_keywords(answers):
    assert {"int4", "_int4", "text", "timestamptz"} <= set(answers["types"].split(","))
    keywords = answers["keywords"].split(",")
    assert "qualify" in keywords and "select" not in keywords
