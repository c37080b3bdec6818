"""knn_join with one_to_one, against sorting all pairs."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist
from small import column, refused

import knnsql
from knnsql.unsupervised import matching


@pytest.fixture(scope="module")
def con():
    with knnsql.connect() as con:
        con.execute("CREATE TABLE treated AS FROM (VALUES (1, 30, 5), (2, 33, 6), (3, 50, 7)) t(id, age, pay)")
        con.execute("CREATE TABLE controls AS FROM (VALUES (7, 32, 1), (8, 20, 2)) t(id, age, pay)")
        yield con


def by_sorting(distances, k):
    """Each row's (row, rank, example), or one with None. An ineligible pair is at infinity."""
    pairs = sorted((round(d, 9), row, example) for (row, example), d in np.ndenumerate(distances) if d < np.inf)
    matches, taken = [[] for _ in distances], set()
    for turn in range(min(k, distances.shape[1])):
        for _, row, example in pairs:
            if len(matches[row]) == turn and example not in taken:
                matches[row].append(example)
                taken.add(example)
    return [(row, *one) for row, own in enumerate(matches) for one in list(enumerate(own, 1)) or [(None, None)]]


def matched(con, source, examples, options):
    con.register("s", pa.table({"n": np.arange(len(source["a"])), **source}))
    con.register("e", pa.table({"n": np.arange(len(examples["a"])), **examples}))
    options = f"features := ['a', 'b'], one_to_one := true, {options}"
    rows = con.execute(f"SELECT n, rank, neighbor_n, distance FROM knn_join('s', 'e', {options})").fetchall()
    return [row[:3] for row in rows], [row[3] for row in rows if row[3] is not None]


def points(rng, shape):
    count = rng.integers(1, 70)
    return {
        "spread": lambda: rng.normal(size=(count, 2)),
        "crowded": lambda: 3 + rng.normal(size=(count, 2)) / 100,
        "tenths": lambda: rng.integers(7, size=(count, 2)) / 10,  # ties that differ in their last bits
        "equal": lambda: rng.integers(2, size=(count, 2)) * 0.4,
    }[shape]()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("of_examples", ["spread", "tenths", "equal"])
@pytest.mark.parametrize("of_rows", ["spread", "crowded", "tenths", "equal"])
def test_it_equals_sorting_all_pairs(con, monkeypatch, of_rows, of_examples, seed):
    rng = np.random.default_rng([seed, *f"{of_rows} {of_examples}".encode()])
    # Short lists and rounds, so that small tables stall, search wider and get new indexes.
    monkeypatch.setattr(matching, "FIRST_WIDTH", int(rng.choice([1, 2, 4])))
    monkeypatch.setattr(matching, "LEAST_BUDGET", int(rng.choice([1, 1000])))
    x, y = points(rng, of_rows), points(rng, of_examples)
    source, examples = (
        {"a": p[:, 0], "b": p[:, 1], **dict(zip(["g", "t", "id"], rng.integers(3, size=(3, len(p))), strict=True))}
        for p in (x, y)
    )
    k, metric = int(rng.choice([1, 1, 2, 3])), rng.choice(["euclidean", "manhattan"])
    distances = cdist(x, y, "cityblock" if metric == "manhattan" else metric)
    conditions = {
        "within := 0.5": distances <= 0.5 + 1e-12,
        "same := ['g']": source["g"][:, None] == examples["g"],
        "before := 't'": source["t"][:, None] > examples["t"],
        "exclude_self := true": source["id"][:, None] != examples["id"],
    }
    chosen = [name for name in conditions if seed and rng.random() < 0.35]
    for name in chosen:
        distances[~conditions[name]] = np.inf
    options = ", ".join([f"k := {k}", f"metric := '{metric}'", "scale := 'none'", *chosen])

    found, found_distances = matched(con, source, examples, options)

    assert found == by_sorting(distances, k)
    assert found_distances == pytest.approx([distances[row, example] for row, rank, example in found if rank])


def test_all_within_the_caliper_are_shared_out_under_mahalanobis(con):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 2)), rng.normal(size=(90, 2)) @ [[1, 2], [0, 1]]
    distances = cdist(x, y, "mahalanobis", VI=np.linalg.inv(np.cov(y.T, bias=True)))
    source, examples = ({"a": p[:, 0], "b": p[:, 1]} for p in (x, y))
    found, _ = matched(con, source, examples, "metric := 'mahalanobis', k := 'all', within := 1")
    assert found == by_sorting(np.where(distances <= 1, distances, np.inf), 90)


def test_equal_rows_take_equal_examples_in_order_across_batches(con):
    rows, examples = (f"'SELECT range AS n, range % 2 AS x FROM range({count})'" for count in (5000, 4500))
    found = column(con, f"neighbor_n FROM knn_join({rows}, {examples}, ['x'], one_to_one := true)")
    assert found == [*range(4500), *[None] * 500]


def test_a_row_that_is_left_over_keeps_its_nulls_and_is_counted(con, caplog):
    found = con.execute("FROM knn_join('treated', 'controls', ['age'], scale := 'none', one_to_one := true)").fetchall()
    assert found == [(1, 30, 5, 1, 10, 8, 20, 2), (2, 33, 6, 1, 1, 7, 32, 1), (3, 50, 7, *[None] * 5)]
    assert "Of 3 rows, one_to_one leaves 1 with no match. Every example is taken." in caplog.text


def test_the_warning_counts_rows_with_fewer_than_k_and_names_the_condition(con, caplog):
    options = "scale := 'none', k := 2, within := 5, one_to_one := true"
    assert column(con, f"neighbor_id FROM knn_join('treated', 'controls', ['age'], {options})") == [None, 7, None]
    assert "2 with no match and 1 with fewer than 2 matches" in caplog.text and "Relax within" in caplog.text


def test_a_self_join_can_exclude_each_row_without_an_id(con):
    rows = "'FROM (VALUES (0), (1), (5)) t(x)'"
    found = column(con, f"neighbor_x FROM knn_join({rows}, {rows}, ['x'], exclude_self := true, one_to_one := true)")
    assert found == [1, 0, None]


@pytest.mark.parametrize(
    "source, examples, expected",
    [
        ("FROM treated LIMIT 0", "controls", []),
        ("treated", "FROM controls LIMIT 0", [None] * 3),
        ("SELECT NULL::INT AS age", "controls", [None]),
        ("SELECT unnest([NULL, 21]) AS age", "SELECT unnest([6, 7]) AS id, unnest([NULL, 20]) AS age", [None, 7]),
    ],
)
def test_empty_sides_and_gaps(con, source, examples, expected):
    options = "['age'], missing := 'null', one_to_one := true"
    assert column(con, f"neighbor_id FROM knn_join('{source}', '{examples}', {options})") == expected


def test_numbers_must_be_chosen_since_one_may_be_the_outcome(con):
    refused(con, "FROM knn_join('treated', 'controls', one_to_one := true)", "outcome", "features := ['age', 'pay']")
    found = column(con, "neighbor_id FROM knn_join('treated', 'controls', exclude := ['pay'], one_to_one := true)")
    assert found == [8, 7, None]


def test_coordinates_need_no_features(con):
    homes, shops = (f"'SELECT 50 AS lat, unnest({lons}) AS lon'" for lons in ([1, 2], [3, 9]))
    assert column(con, f"neighbor_lon FROM knn_join({homes}, {shops}, one_to_one := true)") == [9, 3]


@pytest.mark.parametrize("seed", range(3))
def test_text_is_matched_by_the_distances_of_a_plain_join(con, monkeypatch, seed):
    monkeypatch.setattr(matching, "FIRST_WIDTH", 1)
    rng = np.random.default_rng(seed)
    for name, count in (("s", 40), ("e", 45)):
        names = [" ".join(rng.choice(["acme", "acne", "bolt", "bold", "corp", "zu"], 2)) for _ in range(count)]
        con.register(name, pa.table({"n": np.arange(count), "name": names}))
    distances = np.full((40, 45), np.inf)
    for row, example, distance in con.sql(
        "SELECT n, neighbor_n, distance FROM knn_join('s', 'e', ['name'], 45)"
    ).fetchall():
        distances[row, example] = distance
    found = con.sql("SELECT n, rank, neighbor_n FROM knn_join('s', 'e', ['name'], one_to_one := true)").fetchall()
    assert found == by_sorting(distances, 1)


def test_a_name_is_not_given_an_unrelated_one_that_is_free(con, caplog):
    ours, theirs = (f"$$SELECT unnest({names}) AS name$$" for names in (["acme co", "acme"], ["acme", "bolt"]))
    assert column(con, f"neighbor_name FROM knn_join({ours}, {theirs}, one_to_one := true)") == [None, "acme"]
    assert "nothing in common" in caplog.text


def test_with_ties_is_refused(con):
    refused(con, "FROM knn_join('treated', 'controls', ['age'], with_ties := true, one_to_one := true)", "with_ties")
