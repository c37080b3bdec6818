"""A learned distance's coordinates, on a model written by hand."""

import json
import pickle

import numpy as np
import pytest

from knnsql.learned.distance import DEPTH, NO_CUT, OUTPUTS, LearnedDistance

CATEGORIES = [None, ["red", None, "blue", "green"]]


@pytest.fixture
def distance():
    # One tree, which adds 2 where the number's bin is above 100.
    half = 2 ** (DEPTH - 1)
    cuts = [NO_CUT, 100] + [NO_CUT] * (2 * half - 2)
    # Rows: quantile, scaled value, effect, bin, and the one output's effect.
    number = [[0, 0.5, 1, 0.5], [0, 0.25, 1, 0.25], [-1, 0, 3, 7], [8, 131, 255, 0], [-1, 0, 3, 7]]
    colour = [[0, 1, 0.7, 0.3], [0, 1, 0.7, 0.3], [-2, 2, 1, 0], [8, 255, 180, 80], [-2, 2, 1, 0]]
    return LearnedDistance.from_json(
        {
            "curves": [
                {"knots": [0, 10, 40], "levels": None, "table": number},
                {"knots": [], "levels": ["blue", "red", None], "table": colour},
            ],
            "link": "identity",
            "intercept": [10],
            "carried": 0.5,
            "trees": {"columns": [[0] * 2 * half], "cuts": [cuts], "leaves": [[[0] * half + [8] * half]], "unit": 0.25},
            "warp": [[0, 20], [0, 1]],
            "weights": [2, 0, 0, 0, 0, 3, 1, 1, 20],
            "shares": [0.75, 0.25],
        }
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        pytest.param([5, 0], [0.5, 6, 1.5, 10.75, 10.75], id="between knots"),
        pytest.param([25, 2], [1.5, -6, -0.5, 11.75, 11.75], id="past the tree's cut"),
        pytest.param([np.nan, 1], [1, 3, 8, 14, 14], id="missing"),
        pytest.param([np.inf, 3], [2, 0, 3, 13.5, 13.5], id="above the range, and a new text"),
        pytest.param([-1e308, -1], [0, 0, -1, 9.5, 9.5], id="below the range, and the unseen code"),
    ],
)
def test_coordinates_match_a_sum_by_hand(distance, row, expected):
    assert distance.transform(np.array([row], float), CATEGORIES)[0] == pytest.approx(expected)


def test_no_rows_give_no_coordinates(distance):
    assert distance.transform(np.empty((0, 2)), CATEGORIES).shape == (0, 5)


def test_sources_and_effects(distance):
    assert distance.sources() == [(0,), (1,), (0, 1), (0, 1), (0, 1)]
    assert distance.shares.tolist() == [0.75, 0.25]
    assert [(knots.tolist(), levels, table[OUTPUTS:].tolist()) for knots, levels, table in distance.curves] == [
        ([0, 10, 40], None, [[-1, 0, 3, 7]]),
        ([], ("blue", "red", None), [[-2, 2, 1, 0]]),
    ]


def test_copies_and_batches_give_the_same_bits(distance):
    rng = np.random.default_rng(0)
    matrix = np.c_[rng.uniform(-5, 45, 200), rng.integers(-1, 4, 200)]
    expected = distance.transform(matrix, CATEGORIES)
    stored = LearnedDistance.from_json(json.loads(json.dumps(distance.to_json(), allow_nan=False)))
    for transform in (stored.bind(CATEGORIES), pickle.loads(pickle.dumps(distance)).bind(CATEGORIES)):
        assert np.array_equal(np.vstack([transform(row[None]) for row in matrix]), expected)
