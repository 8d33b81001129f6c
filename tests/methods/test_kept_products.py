"""Unrolling keeps a step's costly products for the reverse pass, when they are small."""

import numpy as np
from support.problems import Ridge, central_difference, flat, relative_error

import boat_ms as boat
from boat_ms._engine.transforms import compiled


def test_kept_products_give_the_gradient_of_the_unrolled_loss(monkeypatch):
    reused, oracle = [], compiled._oracle

    def spy(*args, reusing, **options):
        reused.append(reusing)
        return oracle(*args, reusing=reusing, **options)

    monkeypatch.setattr(compiled, "_oracle", spy)
    ridge = Ridge(features=32, samples=8192)
    offset = ridge.gradient(ridge.x0, np.zeros(32))

    def unrolled(x):
        w, hessian = np.zeros(32), ridge.hessian(x)
        for _ in range(22):  # more than one chunk, so the products really are stored
            w = w - 0.4 * (hessian @ w + offset)
        return ridge.outer_loss(w)

    outer = ridge.build(boat.Unroll(), steps=22, check=False)
    got = flat(outer.hypergradient(ridge.train, ridge.val))
    assert any(reused)
    assert relative_error(got, central_difference(unrolled, ridge.x0)) < 1e-4
