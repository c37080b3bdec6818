"""knnsql join, clusters, outliers and impute, and evaluate --rows."""

import csv
import json
import shlex

import numpy as np
import pytest
from in_process import run
from sklearn.cluster import DBSCAN
from sklearn.neighbors import LocalOutlierFactor

import knnsql

POINTS = np.random.default_rng(0).normal(size=(30, 2))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "people.csv").write_text("who,lat,lon,kind\nann,0,1,a\nbob,0,11,b\n")
    (tmp_path / "shops.csv").write_text("shop,latitude,longitude,kind\nx,1,1,b\ny,0,13,a\n")
    (tmp_path / "gaps.csv").write_text("zip;x;y\n007;1;1,5\n007;2;\n008;2;9,5\n007;3;-1\n")
    np.savetxt("points.csv", POINTS, delimiter=",", header="a,b", comments="")


def rows(*arguments):
    return json.loads(run(*arguments, "--format", "json").stdout)


def written(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def test_join_pairs_names():
    join = ["join", "people.csv", "shops.csv", "--features", "lat=latitude,lon=longitude"]
    found = rows(*join)
    assert [row["neighbor_shop"] for row in found] == ["x", "y"]
    assert [row["distance"] for row in found] == pytest.approx(np.radians([1, 2]) * 6371)
    run(*join, "--same", "kind", "--k", "all", "--within", 1200, "-o", "out.csv")
    assert [row["neighbor_shop"] for row in written("out.csv")] == ["", "x"]


def test_join_one_to_one_uses_each_example_once():
    join = ["join", "people.csv", "SELECT 0 AS lat, unnest([2, -5]) AS lon", "--features", "lat,lon"]
    assert [row["neighbor_lon"] for row in rows(*join)] == [2, 2]
    assert [row["neighbor_lon"] for row in rows(*join, "--one-to-one")] == [2, -5]


def test_join_does_not_pass_over_coordinates_with_different_names():
    assert "--features lat=latitude,lon=longitude" in run("join", "people.csv", "shops.csv", status=1).stderr


def test_join_says_once_what_it_compared():
    join = ["join", "people.csv", "shops.csv", "--features", "lat=latitude,lon=longitude", "-o", "out.csv"]
    assert run(*join).stderr.count("Compared 'latitude', 'longitude', in kilometres.") == 1
    assert "Compared 'a', 'b', in standard deviations." in run("join", "points.csv", "points.csv").stderr


def test_each_side_of_a_join_has_its_own_encoding(tmp_path):
    (tmp_path / "new.csv").write_text("город\nТверь\n", encoding="utf-8")
    (tmp_path / "old.csv").write_text("город,n\nТула,1\nТверь,2\n", encoding="cp1251")
    assert "--examples-encoding" in run("join", "new.csv", "old.csv", "--encoding", "cp1251", status=1).stderr
    [row] = rows("join", "new.csv", "old.csv", "--examples-encoding", "cp1251")
    assert (row["город"], row["neighbor_город"], row["distance"]) == ("Тверь", "Тверь", 0)
    found = rows("join", "old.csv", "new.csv", "--encoding", "cp1251", "--examples-encoding", "utf-8")
    assert [row["distance"] for row in found] == [None, 0]


def test_outliers_of_a_file_and_of_a_stored_model():
    expected = pytest.approx(-LocalOutlierFactor(4).fit(POINTS).negative_outlier_factor_)
    found = rows("outliers", "points.csv", "--features", "a,b", "--scale", "none", "--k", 4)
    assert [row["lof"] for row in found] == expected
    with knnsql.connect("my.duckdb") as con:
        knnsql.fit(con, "m", "points.csv", features=["a", "b"], scale="none")
    assert [row["lof"] for row in rows("outliers", "--db", "my.duckdb", "--k", 4)] == expected


def test_outliers_among_other_examples():
    found = rows("outliers", "SELECT 3 AS a, 3 AS b", "--train", "points.csv", "--features", "a,b", "--scale", "none")
    assert [row["lof"] for row in found] == pytest.approx(
        -LocalOutlierFactor(20, novelty=True).fit(POINTS).score_samples([[3, 3]])
    )


def test_outliers_asks_for_features():
    assert "--features" in run("outliers", "points.csv", status=2).stderr


def test_clusters_leaves_out_the_noise_that_dbscan_does():
    found = rows("clusters", "points.csv", "--within", "0.6", "--min-rows", "3", "--scale", "none")
    is_noise = DBSCAN(0.6, min_samples=3).fit_predict(POINTS) < 0
    assert [row["cluster"] is None for row in found] == is_noise.tolist()
    assert "needs the greatest distance" in run("clusters", "points.csv", status=1).stderr


def test_impute_writes_a_file_but_not_over_its_source():
    done = run("impute", "gaps.csv", "--same", "zip", "--missing-values", "-1", "--decimal", ",", "-o", "out.csv")
    assert "Filled gaps: 2 in 'y'" in done.stderr
    found = [(row["zip"], float(row["y"])) for row in written("out.csv")]
    assert found == [("007", 1.5), ("007", 1.5), ("008", 9.5), ("007", 1.5)]
    run("impute", "gaps.csv", "-o", "gaps.csv", status=1)


def test_evaluate_writes_each_row_with_its_held_out_prediction():
    run("evaluate", "--train", "points.csv", "--label", "b", "--k", 1, "--rows", "out.csv")
    nearest = np.abs(POINTS[:, :1] - POINTS[:, 0]).argsort(axis=1)[:, 1]
    assert [float(row["residual"]) for row in written("out.csv")] == pytest.approx(POINTS[:, 1] - POINTS[nearest, 1])


@pytest.mark.parametrize("names", ["latitude,longitude", "широта,долгота", "\"shop's lat, N\",shop's lon"])
def test_the_features_that_an_error_shows_can_be_pasted(tmp_path, names):
    (tmp_path / "places.csv").write_text(f"shop,{names}\nx,1,1\ny,0,13\n", "utf-8")
    advice = run("join", "people.csv", "places.csv", status=1).stderr
    pasted = shlex.split(advice[advice.index("--features") :].rstrip(".\n"))
    found = json.loads(run("join", "people.csv", "places.csv", *pasted, "--format", "json").stdout)
    assert [(row["neighbor_shop"], round(row["distance"])) for row in found] == [("x", 111), ("y", 222)]


def test_warnings_and_errors_show_flags_only_where_the_command_has_them():
    assert "add --scale none." in run("clusters", "points.csv", "--within", 1).stderr
    assert "as in --within 0.5," in run("clusters", "points.csv", status=1).stderr
    assert "add scale := 'none'." in run("query", "FROM knn_clusters('points.csv', within := 1)").stderr
