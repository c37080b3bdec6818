"""Learning a distance. The vote is scikit-learn's, in the learned coordinates."""

import json

import numpy as np
import pytest
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.neighbors import KNeighborsRegressor

from knnsql.errors import Error
from knnsql.learned.distance import OUTPUTS, LearnedDistance
from knnsql.learned.fit import learn
from knnsql.parallel import Interrupted, Workers

pytestmark = pytest.mark.slow


def predict(x, y, classes, queries, categories=None, **options):
    categories = categories or [None] * x.shape[1]
    distance, k = learn(x, categories, y, classes, Workers(), **options)
    voter = KNeighborsRegressor(k, weights=lambda d: np.exp(d[:, :1] - d), algorithm="brute")
    voter.fit(distance.transform(x, categories), np.eye(classes)[y] if classes else y)
    return voter.predict(distance.transform(queries, categories))


def mixed(n, classes, seed=0):
    """A curved number with gaps, a number that only interacts, noise, and a category."""
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(size=(n, 3)), rng.integers(4, size=n)]
    y = x[:, 0] ** 2 + x[:, 0] * x[:, 1] + x[:, 3] + 0.2 * rng.normal(size=n)
    x[::17, 0] = np.nan
    codes = np.argsort(np.argsort(y)) * classes // n
    return x, [None, None, None, ["d", None, "b", "a"]], codes if classes else y


def test_it_beats_boosting_on_friedmans_function():
    x, y = make_friedman1(2000, noise=1, random_state=0)
    theirs = HistGradientBoostingRegressor(random_state=0).fit(x[:1000], y[:1000]).predict(x[1000:])
    assert np.mean((predict(x[:1000], y[:1000], 0, x[1000:]) - y[1000:]) ** 2) < np.mean((theirs - y[1000:]) ** 2)


def test_it_finds_an_interaction_among_noise():
    x = np.random.default_rng(0).normal(size=(1500, 8))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    assert np.mean(predict(x[:1000], y[:1000], 2, x[1000:]).argmax(axis=1) == y[1000:]) > 0.93


def test_noise_gives_probabilities_near_the_base_rate():
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.normal(size=(1200, 10)), np.arange(1200)], rng.integers(2, size=1200)
    votes = predict(x[:600], y[:600], 2, x[600:], [None] * 10 + [[f"id{i}" for i in range(1200)]])
    assert np.mean((votes[:, 1] - y[600:]) ** 2) < 0.265


def test_a_category_with_many_values():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(300, size=3000), rng.normal(size=300)
    x, y = np.c_[codes, rng.normal(size=3000)], effects[codes] + 0.3 * rng.normal(size=3000)
    votes = predict(x[:2500], y[:2500], 0, x[2500:], [[str(i) for i in range(300)], None])
    assert np.mean((votes - y[2500:]) ** 2) < 0.15


def test_hundreds_of_classes():
    rng = np.random.default_rng(0)
    y = np.arange(1500) % 200
    x = np.c_[rng.normal(size=(200, 6))[y] + 0.1 * rng.normal(size=(1500, 6)), rng.normal(size=(1500, 6))]
    assert np.mean(predict(x[:1200], y[:1200], 200, x[1200:]).argmax(axis=1) == y[1200:]) > 0.95


def test_more_columns_than_rows():
    x = np.random.default_rng(0).normal(size=(500, 400))
    y = (x[:, :3].sum(axis=1) > 0).astype(int)
    assert np.mean(predict(x[:300], y[:300], 2, x[300:]).argmax(axis=1) == y[300:]) > 0.8


def test_it_finds_a_bend_and_an_interaction_among_many_columns():
    x = np.random.default_rng(0).normal(size=(1000, 130))
    y = x[:, 0] ** 2 + x[:, 1] * (1 + x[:, 2])
    # The best straight line explains 1 of the variance of 4.
    assert np.mean((predict(x[:700], y[:700], 0, x[700:]) - y[700:]) ** 2) < 1.5


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_huge_and_tiny_units_are_learned_as_well(unit):
    x = np.random.default_rng(0).uniform(-1, 1, size=(400, 3))
    y = x[:, 0] ** 2
    votes = predict(unit * x[:300], unit * y[:300], 0, unit * x[300:]) / unit
    assert votes == pytest.approx(y[300:], abs=0.1)


def test_row_weights_say_which_rows_to_fit():
    x = np.random.default_rng(0).normal(size=(400, 2))
    first = np.arange(400) < 200
    y = np.where(first, x[:, 0], x[:, 1])
    for weights, column in ((first + 1e-3, 0), (1.0 * ~first, 1)):
        distance, _ = learn(x, [None, None], y, 0, Workers(), weights)
        assert distance.shares[column] > 0.8


@pytest.mark.parametrize("classes", [0, 2, 3, 15])
def test_order_codes_threads_and_storage_change_nothing(classes):
    x, categories, y = mixed(300, classes)
    distance, k = learn(x, categories, y, classes, Workers())
    order = np.random.default_rng(1).permutation(len(x))
    recoded, texts = np.c_[x[:, :3], 4 - x[:, 3]], [None, None, None, ["unused", "a", "b", None, "d"]]
    again, again_k = learn(recoded[order], texts, y[order], classes, Workers(3))
    assert (again.to_json(), again_k) == (distance.to_json(), k)

    transform = LearnedDistance.from_json(json.loads(json.dumps(distance.to_json(), allow_nan=False))).bind(texts)
    assert np.array_equal(np.vstack([transform(row[None]) for row in recoded]), distance.transform(x, categories))


def test_the_effects_recover_a_curve():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=(600, 2))
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=600)
    distance, _ = learn(x, [None, None], y, 0, Workers())
    knots, _, table = distance.curves[0]
    assert table[OUTPUTS, :-1] * y.std() + y.mean() == pytest.approx(np.sin(2 * knots), abs=0.1)
    assert distance.shares[1] < 0.1 and distance.shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("n", [1, 2, 5, 16, 60])
@pytest.mark.parametrize("label", ["one class", "a lone example", "all differ", "constant", "one spike", "huge"])
@pytest.mark.parametrize("constant", [False, True])
def test_awkward_tables_give_a_sound_model(n, label, constant):
    rng, rows = np.random.default_rng(0), np.arange(n)
    x = np.c_[np.ones(n), np.full(n, np.nan), rng.uniform(-1, 1, n) * 1.7e308, rows * 5e-324, rows % 2]
    x, categories = x[[0] * n] if constant else x, [None] * 4 + [["a", None]]
    y, classes = {
        "one class": (rows * 0, 1),
        "a lone example": (1 * (rows == 0), 2),
        "all differ": (rows, n),
        "constant": (np.full(n, 3.0), 0),
        "one spike": (1e6 * (rows == 0), 0),
        "huge": (rng.normal(size=n) * 1e300, 0),
    }[label]
    distance, k = learn(x, categories, y, classes, Workers())
    queries = np.array([[np.nan] * 4 + [-1], [np.inf, -np.inf, 0, 1e308, 1], *x])
    coordinates = distance.transform(queries, categories)
    assert 1 <= k <= max(n - 1, 1)
    assert np.isfinite(coordinates).all() and coordinates.shape[1] == len(distance.sources()) > 0
    assert all(distance.sources())
    json.dumps(distance.to_json(), allow_nan=False)


def test_a_given_k_is_kept_and_progress_rises_to_one():
    shares = []
    assert learn(*mixed(100, 2), 2, Workers(), k=7, progress=shares.append)[1] == 7
    assert shares == sorted(shares) and shares[-1] == 1


def test_it_stops_when_asked():
    workers = Workers()
    with pytest.raises(Interrupted):
        learn(*mixed(100, 2), 2, workers, progress=lambda share: workers.stop.set())


def test_rows_of_no_weight_are_an_error():
    with pytest.raises(Error, match="nothing to learn"):
        learn(*mixed(20, 2), 2, Workers(), np.zeros(20))
