"""The functions in a local Spark session. Only the fixtures import pyspark, so other runs can collect this file."""

import datetime
import os
import re
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from programs import ROOT, blocks_run_by

import knnsql
from knnsql.errors import Error

pytestmark = pytest.mark.spark

ZONE = "America/New_York"
SETTINGS = {
    "spark.master": "local[1]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.session.timeZone": ZONE,
    "spark.sql.execution.arrow.maxRecordsPerBatch": "64",
}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        warehouse = {"spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse"))}
        with SparkSession.builder.config(map=SETTINGS | warehouse).getOrCreate() as session:
            yield session


@pytest.fixture
def register(spark, con):
    from knnsql.spark import register

    return lambda model=None: register(spark, con, model)


def one_row(spark, expressions):
    return tuple(spark.sql(f"SELECT {expressions}").collect()[0])


def test_it_agrees_with_scikit_learn(spark, con, register):
    from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

    # Continuous values, two classes and an odd k: no tie rule comes into play.
    rng = np.random.default_rng(0)
    x, y, queries = rng.normal(size=(500, 2)), rng.integers(2, size=500), rng.normal(size=(200, 2))
    knnsql.fit(con, "m", pa.table({"a": x[:, 0], "b": x[:, 1], "y": y}), label="y", scale="none", k=5)
    register()
    found = spark.createDataFrame(pa.table({"b": queries[:, 1], "a": queries[:, 0]})).selectExpr(
        "knn_classify(a, b, 3) AS by_position",
        "knn_classify(struct(*)) AS own_k",
        "knn_classify(struct(b AS B, a AS A), 3) AS by_name",
        "knn_classify(struct(a + 0, b + 0), k => 3) AS unnamed",
        "knn_proba(a, b, 3)[1] AS share",
        "knn_regress(a, b, 3) AS mean",
    )
    found, three = found.toArrow().to_pydict(), KNeighborsClassifier(3).fit(x, y)
    assert found["by_position"] == found["by_name"] == found["unnamed"] == three.predict(queries).tolist()
    assert found["own_k"] == KNeighborsClassifier(5).fit(x, y).predict(queries).tolist()
    assert found["share"] == pytest.approx(three.predict_proba(queries)[:, 1])
    assert found["mean"] == pytest.approx(KNeighborsRegressor(3).fit(x, y).predict(queries))


ROWS = """
SELECT i AS id, nullif(hash(i, 1) % 40, 0)::INTEGER AS age, (nullif(hash(i, 2) % 30, 0) / 10)::DECIMAL(4, 1) AS income,
    ['own', 'rent', NULL, CASE WHEN i >= 400 THEN 'boat' END][(hash(i, 3) % 4 + 1)::INTEGER] AS home,
    DATE '2024-01-01' + nullif(hash(i, 4) % 50, 0)::INTEGER AS day,
    TIMESTAMP '2024-03-09' + to_hours((hash(i, 5) % 72)::INTEGER) AS local,
    TIMESTAMPTZ '2024-03-09 00:00:00+00' + to_hours((hash(i, 6) % 72)::INTEGER) AS instant,
    CASE WHEN i % 17 > 0 THEN [sin(i), cos(3 * i)]::FLOAT[] END AS vector,
    CASE WHEN i % 19 > 0 THEN 'Café ' || hash(i, 7) % 500 END AS name,
    ['t' || i % 7, 'u' || i % 11] AS tags, MAP {i % 5: 1.5::DOUBLE, 5 + i % 3: sin(i)} AS counts,
    nullif(i % 6, 0) AS k, ((coalesce(age, 0) // 14 + (i % 9 = 0)::INTEGER) % 3)::INTEGER AS y
FROM range(550) t(i)
"""
MIXED = {"features": ["age", "income", "home"]}
MODELS = {
    "gaps void a row": MIXED | {"missing": "null"},
    "gaps are filled": MIXED | {"missing": "impute", "weights": "distance", "class_weights": {"1": 2}},
    "learned": MIXED | {"metric": "learned"},
    "registered metric": {"features": ["age", "income"], "metric": "largest"},
    "regression": MIXED | {"task": "regress"},
    "times": {"features": ["day", "local", "instant"]},
    "lists": {"features": ["vector"], "metric": "cosine"},
    "terms": {"features": ["name", "tags", "counts"], "text": ["name"]},
    "conditions": {"features": ["age", "income"], "same": ["home"], "before": "instant"},
}


@pytest.mark.parametrize("case", MODELS)
def test_the_answers_are_duckdbs(spark, con, register, case, tmp_path):
    con.execute(f"SET TimeZone = '{ZONE}'")
    con.execute(f"CREATE TABLE examples AS FROM ({ROWS}) WHERE id < 400")
    con.execute(f"CREATE TABLE queries AS FROM ({ROWS}) WHERE id >= 400")
    knnsql.register_metric(con, "largest", lambda a, b: np.abs(a[:, None] - b).max(axis=2))
    knnsql.fit(con, "m", "examples", label="y", **MODELS[case])
    register()
    con.table("queries").write_parquet(path := str(tmp_path / "queries.parquet"))
    spark.read.parquet(path).createOrReplaceTempView("queries")

    given = "{row}" if case == "conditions" else ", ".join(MODELS[case]["features"])
    calls = f"knn_classify({given}, k), knn_regress({given}, 4), knn_proba({given}, k), knn_classify({{row}})"
    query = f"SELECT {calls} FROM queries"
    expected = con.sql(query.format(row="queries")).fetchall()
    assert list(map(tuple, spark.sql(query.format(row="struct(*)")).collect())) == expected
    assert {label for label, *_ in expected} == {None, 0, 1, 2}


def test_an_instant_is_read_in_sparks_zone_where_the_examples_have_none(spark, con, register):
    hours = "SELECT TIMESTAMP '2024-01-01' + to_hours(i) AS seen, i AS hour FROM range(24) t(i)"
    knnsql.fit(con, "m", hours, label="hour", features=["seen"], task="regress")
    register()
    assert one_row(spark, "knn_regress(TIMESTAMP '2024-01-01 12:00:00Z', 1)") == (7,)


UUID = "00000000-0000-0000-0000-00000000000"
LABELS = [
    ("['no', 'No'][i + 1]", "string", "No"),
    ("i = 1", "boolean", True),
    ("i::TINYINT", "tinyint", 1),
    ("(254 + i)::UTINYINT", "smallint", 255),
    ("(18446744073709551614 + i)::UBIGINT", "decimal(20,0)", 2**64 - 1),
    ("i::HUGEINT", "decimal(38,0)", 1),
    ("(i / 4)::FLOAT", "float", 0.25),
    ("(i / 4)::DECIMAL(4, 2)", "decimal(4,2)", Decimal("0.25")),
    ("DATE '2024-01-01' + i::INTEGER", "date", datetime.date(2024, 1, 2)),
    ("make_timestamp(i * 1000000)::TIMESTAMP_S", "timestamp_ntz", datetime.datetime(1970, 1, 1, 0, 0, 1)),
    ("make_timestamp_ns(i)", "string", "1970-01-01 00:00:00.000000001"),
    ("to_timestamp(86400 * i)", "timestamp", datetime.datetime.fromtimestamp(86400)),
    ("unhex('F' || i)", "binary", b"\xf1"),
    ("['b', 'a'][i + 1]::ENUM('b', 'a')", "string", "a"),
    (f"('{UUID}' || i)::UUID", "string", f"{UUID}1"),
    ("to_months(i::INTEGER)", "string", "1 month"),
]


@pytest.mark.parametrize("label, kind, expected", LABELS, ids=[label for label, _, _ in LABELS])
def test_a_label_keeps_its_type(spark, con, register, label, kind, expected):
    examples = f"SELECT i / 1 AS x, {label} AS y FROM range(2) t(i)"
    knnsql.fit(con, "m", examples, label="y", features=["x"], task="classify", k=1)
    register()
    found = spark.sql("SELECT knn_classify(0.9, 1) AS label, knn_proba(0.9) AS shares")
    assert found.dtypes == [("label", kind), ("shares", f"map<{kind},double>")]
    [(winner, shares)] = found.collect()
    assert winner == expected and shares.pop(expected) == 1 and list(shares.values()) == [0]


def test_with_many_labels_only_those_with_votes_are_listed(spark, con, register):
    knnsql.fit(con, "m", "SELECT i / 1 AS x, i AS y FROM range(1200) t(i)", label="y", features=["x"], task="classify")
    register()
    assert one_row(spark, "knn_proba(7.4, 2), knn_proba(7.4, NULL)") == ({7: 0.5, 8: 0.5}, None)


def test_null_gives_null(spark, con, register):
    knnsql.fit(con, "m", "VALUES (1.5, 0), (2.5, 1)", label="col1", features=["col0"], k=1, missing="null")
    register()
    calls = "knn_classify(NULL, 1), knn_regress(2, NULL), knn_proba(NULL), knn_classify(NULL::STRUCT<col0: INT>)"
    assert one_row(spark, calls) == (None,) * 4


def test_a_snapshot_stays_until_it_is_registered_again(spark, con, register):
    con.execute("CREATE TABLE t AS FROM (VALUES (0.5, 'far'), (5.5, 'old')) v(x, y)")
    knnsql.fit(con, "m", "t", label="y", features=["x"], k=1)
    con.execute("CALL knn_freeze('m', 'frozen')")
    register()
    con.execute("INSERT INTO t VALUES (9, 'new')")
    earlier = spark.sql("SELECT knn_classify(9, 1)")
    register()
    later = spark.sql("SELECT knn_classify(9, 1)")
    register("frozen")
    con.close()
    found = earlier.union(later).union(spark.sql("SELECT knn_classify(9, 1)")).collect()
    assert [label for (label,) in found] == ["old", "new", "old"]


def test_a_worker_builds_its_index_once(spark, con, register):
    from pyspark.sql.functions import arrow_udf

    @arrow_udf("string")
    def index_of_worker(ids: pa.Array) -> pa.Array:
        from knnsql.spark import _latest

        [served] = _latest.values()
        mark = vars(served.model._built["index"]).setdefault("mark", os.urandom(8).hex())
        return pa.array([f"{os.getpid()} {mark}"] * len(ids))

    knnsql.fit(con, "m", "SELECT i / 1 AS x, i % 2 AS y FROM range(10) t(i)", label="y", features=["x"])
    register()
    rows, seen = spark.range(0, 300, numPartitions=2), set()
    for call in ("knn_classify(id, 1)", "knn_regress(id, 1)", "knn_proba(id, 1)[1]"):
        assert [value for (value,) in rows.selectExpr(call).collect()] == [0, 1] * 5 + [1] * 290
        # This query does not use the broadcast, so Spark takes it from the worker.
        seen |= {index for (index,) in rows.select(index_of_worker("id")).collect()}
    assert len(seen) == 1


@pytest.mark.parametrize(
    "call, message",
    [
        ("knn_classify(42, 34)", "has 2 features ('age', 'income'), but the call gives 1 and then k"),
        ("knn_classify(struct(42, 34, 1))", "but the call gives 3. Give each feature"),
        ("knn_classify(struct(42 AS age, 34 AS incme))", "no column 'income' in the struct. Did you mean 'incme'?"),
        ("knn_classify(42, 34, 3, model => 'risk')", "Choose the model in knnsql.spark.register"),
        ("knn_classify()", "The call gives no features"),
        ("knn_proba(42, 34, 0)", "k is 0"),
        ("knn_regress(42, 34, 3)", "Regression needs a label that is a number, but 'overdue'"),
    ],
)
def test_a_wrong_call_is_explained(spark, bank, register, call, message):
    from pyspark.errors import PythonException

    register()
    with pytest.raises(PythonException, match=re.escape(message)):
        one_row(spark, call)


def test_conditions_need_a_row(spark, bank, register):
    from pyspark.errors import PythonException

    knnsql.fit(bank, "peers", "borrowers", label="overdue", features=["income"], same=["age"])
    register("peers")
    with pytest.raises(PythonException, match="also needs 'age'. Give a row"):
        one_row(spark, "knn_classify(34, 3)")


def test_what_cannot_be_registered_is_refused_at_once(spark, bank):
    from knnsql.spark import register

    knnsql.fit(bank, "unlabelled", "applicants", features=["age"])
    with pytest.raises(Error, match="has no label"):
        register(spark, bank, "unlabelled")
    with pytest.raises(Error, match="Did you mean 'risk'"):
        register(spark, bank, "risc")
    with pytest.raises(Error, match="must be a classic SparkSession"):
        register(bank, spark)


def test_a_worker_refuses_a_model_from_another_version(spark, bank, register, monkeypatch):
    from pyspark.errors import PythonException

    monkeypatch.setattr("knnsql.spark.__version__", "0.0.1")
    register()
    with pytest.raises(PythonException, match="but the driver has 0.0.1"):
        one_row(spark, "knn_classify(42, 34, 3)")


def test_the_manuals_examples_print_what_is_shown(spark, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    # The JVM keeps the folder that it started in.
    names, blocks = {}, blocks_run_by(__file__, "spark.md")
    for code in blocks:
        exec(code.replace('"data/applicants.csv"', repr(str(ROOT / "data" / "applicants.csv"))), names)
    shown = re.findall(r"```text\n(\+.*?)```", (ROOT / "docs" / "spark.md").read_text(), re.S)
    assert len(blocks) == 3 and capsys.readouterr().out.split() == "".join(shown).split()
