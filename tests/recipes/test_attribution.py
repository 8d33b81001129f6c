"""Both kinds of attribution, against float64 retraining of a linear model."""

import numpy as np
import pytest
from mindspore import nn
from support.problems import central_difference, flat, relative_error

import boat_ms as boat
from boat_ms import recipes

random = np.random.default_rng(0)
INPUTS, TARGETS, QUERIES, ANSWERS = (random.normal(size=s) for s in ((12, 3), 12, (2, 3), 2))


def linear():
    return nn.Dense(3, 1, "ones", has_bias=False)


def assert_follows(recipe, train):
    """``train(weights)`` is the reference for what the recipe's training gives."""
    want = central_difference(
        lambda weights: (QUERIES @ train(weights) - ANSWERS) ** 2, np.ones(12)
    )
    assert relative_error(recipe.scores(QUERIES, ANSWERS), want.T) < 1e-3
    with recipe.retrained(kept := np.arange(12) % 3) as model:
        assert relative_error(flat([model.weight]), train(kept)) < 1e-4
    assert relative_error(recipe.scores(QUERIES, ANSWERS), want.T) < 1e-3


def test_influence_is_the_derivative_of_the_minimum():
    def train(weights):
        weighted = 2 * INPUTS.T * weights / 12
        return np.linalg.solve(weighted @ INPUTS + 0.1 * np.eye(3), weighted @ TARGETS)

    influence = recipes.Influence(linear(), (INPUTS, TARGETS), weight_decay=0.1)
    influence.train()
    assert_follows(influence, train)


def test_replay_is_the_derivative_of_the_run():
    def train(weights):
        w, speed, batches = np.ones(3), 0, recipes.Batches(INPUTS, TARGETS, weights, size=4)
        for X, y, own in [batch for _ in range(5) for batch in batches]:
            speed = 0.9 * speed + 2 * X.T @ (own * (X @ w - y)) / 4
            w = w - 0.05 * speed
        return w

    assert_follows(recipes.Replay(model := linear(), (INPUTS, TARGETS), batch_size=4), train)
    assert (flat([model.weight]) == 1).all()


def test_bad_weights_and_queries_are_refused():
    replay = recipes.Replay(linear(), (INPUTS, TARGETS))
    with pytest.raises(boat.BoatError, match="12 finite numbers"), replay.retrained(np.ones(5)):
        pass
    with pytest.raises(boat.BoatError, match="one row for every sample"):
        replay.scores(QUERIES, TARGETS)
