"""The effects of a learned distance recover those that the data was made with, and knnsql explain shows them."""

import json

import numpy as np
import pyarrow as pa
import pytest
from programs import run
from pytest import approx

import knnsql
from knnsql import api
from knnsql.learned.effects import Effects

SIZE = 1000
RNG = np.random.default_rng(0)
X, NOISE, ERROR, CHANCE = RNG.uniform(-1, 1, SIZE), RNG.normal(size=SIZE), RNG.normal(size=SIZE), RNG.random(SIZE)
IS_B = np.arange(SIZE) % 2


def fit(con, y, x=X):
    con.register("rows", pa.table({"x": x, "kind": np.array(["a", "b"])[IS_B], "noise": NOISE, "y": y}))
    con.execute("CREATE TABLE ex AS FROM rows")
    knnsql.fit(con, "m", "ex", label="y", metric="learned")


def effects_at(con, x, kind, watched=None):
    model = api.snapshot(con)
    effects = Effects.of(model.metric, watched)
    row = model.matrix(pa.table({"x": pa.array([x], pa.float64()), "kind": [kind], "noise": [0.0]}))
    return {one["feature"]: one for one in effects.records(effects.of_row(row, watched), watched)}


def test_amounts_are_in_the_units_of_the_label_whatever_the_table_becomes(con):
    gap = CHANCE < 0.1
    y = np.where(gap, 900, 1000 * X) + 400 * IS_B + 30 * ERROR
    fit(con, y, np.where(gap, np.nan, X))
    con.execute("INSERT INTO ex VALUES (0, 'a', 0, 1e6)")
    found, mean = effects_at(con, 0.5, "b"), np.where(gap, 900, 1000 * X).mean()
    assert list(found) == ["x", "kind", "noise"] and sum(one["weight"] for one in found.values()) == approx(1)
    assert [one["effect"] for one in found.values()] == approx([500 - mean, 200, 0], abs=20)
    found = effects_at(con, None, "unseen")
    assert (found["x"]["effect"], found["kind"]["effect"]) == approx((900 - mean, 0), abs=20)


def test_a_skewed_label_has_factors(con):
    fit(con, np.exp(2 * X + np.log(4) * IS_B + ERROR / 20))
    kind = effects_at(con, 0, "b")["kind"]
    assert (kind["scale"], kind["effect"]) == ("ratio", approx(2, rel=0.05))


def test_odds_keep_their_class_when_a_new_one_arrives(con):
    fit(con, np.where(1 / (1 + np.exp(-2 * X)) > CHANCE, "yes", "no"))
    con.execute("INSERT INTO ex VALUES (0, 'a', 0, 'maybe')")
    yes, no = (effects_at(con, 0.5, "a", watched)["x"] for watched in ("yes", "no"))
    assert (yes["subject"], yes["effect"]) == ("yes", approx(np.e, rel=0.3))
    assert (no["subject"], no["effect"]) == ("no", approx(1 / yes["effect"]))


def test_each_of_several_classes_has_its_own_effect(con):
    fit(con, np.where(IS_B, "third", np.where(X > 0, "second", "first")))
    assert effects_at(con, 0, "b", "third")["kind"]["effect"] == approx(0.5, abs=0.02)
    assert effects_at(con, 0, "b", "first")["kind"]["effect"] == approx(-0.25, abs=0.04)
    assert effects_at(con, 0, "b", "new")["kind"]["effect"] is None


@pytest.mark.slow
def test_explain_shows_each_weight_and_effect(tmp_path):
    with knnsql.connect(db := tmp_path / "m.duckdb") as con:
        fit(con, 1000 * X + 400 * IS_B + 30 * ERROR)
    command = ["explain", "x=0.5", "kind=a", "noise=0", "--db", db]
    lines = [line.split() for line in run(*command).stdout.splitlines()]
    x, kind = lines[lines.index(["learned", "weight", "this", "row", "effect", "on", "y"]) + 1 :][:2]
    assert (x[0], x[2], float(x[3])) == ("x", "0.5", approx(500 - 1000 * X.mean(), abs=20))
    assert (kind[0], kind[2], float(kind[3])) == ("kind", "a", approx(-200, abs=20))
    (found,) = json.loads(run(*command, "--format", "json").stdout)
    assert (found["learned"][1]["feature"], found["learned"][1]["effect"]) == ("kind", approx(-200, abs=20))
