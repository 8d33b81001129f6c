"""The linear solvers alone, and what the optimizers make of their verdicts."""

import re
import warnings

import numpy as np
import pytest
from mindspore import nn
from support.problems import Holder, flat, relative_error

import boat_ms as boat
from boat_ms import linalg
from boat_ms.linalg import Status
from boat_ms.methods import xp

KRYLOV = [linalg.cg, linalg.minres]
SIZE = 6


def run(solver, matrix, b, **options):
    H = xp.array(np.asarray(matrix, np.float32))
    found = solver(lambda v: xp.matmul(H, v), xp.array(np.asarray(b, np.float32)), **options)
    return found.value.numpy().astype(np.float64), found.info()


def with_spectrum(eigenvalues, seed):
    random = np.random.default_rng(seed)
    Q = np.linalg.qr(random.normal(size=(SIZE, SIZE)))[0]
    return Q * eigenvalues @ Q.T, random.normal(size=SIZE)


@pytest.mark.parametrize("solver", KRYLOV)
@pytest.mark.parametrize("tol", [0.0, 1e-6])
@pytest.mark.parametrize(
    ("diagonal", "b"), [([2, 2], [1, 3]), ([1, 10], [1, 1]), ([1, 10], [0, 0]), ([1, 0], [2, 0])]
)
def test_gives_the_converged_iterate(solver, tol, diagonal, b):
    v, info = run(solver, np.diag(diagonal), b, steps=4, tol=tol)
    np.testing.assert_allclose(v, np.divide(b, np.maximum(diagonal, 1)), rtol=1e-5)
    assert info.status is Status.CONVERGED


@pytest.mark.parametrize("solver", KRYLOV)
@pytest.mark.parametrize(("of_h", "of_b"), [(1, 1), (1e-6, 1e-25), (1e6, 1e25)])
def test_random_definite_systems_at_any_scale(solver, of_h, of_b):
    for seed in range(10):
        H, b = with_spectrum(np.geomspace(1, 30, SIZE), seed)
        v, info = run(solver, H * of_h, b * of_b, steps=12, tol=1e-6)
        assert relative_error(v * of_h / of_b, np.linalg.solve(H, b)) < 2e-5
        assert info.status is Status.CONVERGED


@pytest.mark.parametrize("solver", KRYLOV)
def test_a_truncated_solve_reports_its_true_residual(solver):
    H, b = with_spectrum(np.geomspace(1, 30, SIZE), 0)
    v, info = run(solver, H, b, steps=2)
    assert (info.status, info.iterations) == (Status.MAX_STEPS, 2)
    assert info.residual == pytest.approx(relative_error(H @ v, b), rel=1e-4)


def test_minres_solves_indefinite_systems_where_cg_stops():
    for seed in range(10):
        H, b = with_spectrum([-5, -2, -1, 1, 3, 8], seed)
        v, info = run(linalg.minres, H, b, steps=12, tol=1e-6)
        assert relative_error(v, np.linalg.solve(H, b)) < 2e-5
        assert info.status is Status.CONVERGED
        v, info = run(linalg.cg, H, b, steps=12, tol=1e-6)
        assert info.status is Status.INDEFINITE
        assert info.residual == pytest.approx(relative_error(H @ v, b), rel=1e-3)


def test_minres_passes_a_direction_of_zero_curvature():
    v, _ = run(linalg.minres, np.diag([1, -1]), [1, 1], steps=4)
    np.testing.assert_allclose(v, [1, -1], rtol=1e-5)


@pytest.mark.parametrize("solver", KRYLOV)
@pytest.mark.parametrize("diagonal", [[1, 0], [0, 0]])
def test_a_singular_system_is_reported(solver, diagonal):
    v, info = run(solver, np.diag(diagonal), [1, 1], steps=4)
    assert info.status is Status.SINGULAR
    assert info.residual == pytest.approx(relative_error(diagonal * v, np.ones(2)), rel=1e-4)


def test_minres_stops_at_the_least_residual_of_a_singular_system():
    for seed in range(10):
        H, b = with_spectrum([0, 0, -1, 1, 3, 4], seed)
        v, info = run(linalg.minres, H, b, steps=12, tol=1e-6)
        assert info.status is Status.SINGULAR
        assert relative_error(H @ v, H @ np.linalg.pinv(H, 1e-9) @ b) < 1e-3


@pytest.mark.parametrize("solver", [*KRYLOV, linalg.neumann])
def test_a_long_solve_ends_early_and_stays_put(solver):
    calls = []
    diagonal = xp.array([1.0, 2.0])
    found = solver(
        lambda v: calls.append(1) or diagonal * v, xp.array([1.0, 1.0]), steps=23 * 5, tol=1e-4
    )
    np.testing.assert_allclose(found.value.numpy(), [1, 0.5], rtol=2e-4)
    assert len(calls) < 40


def test_neumann_picks_a_step_that_converges():
    for seed in range(10):
        H, b = with_spectrum(np.linspace(1, 4, SIZE) * 10.0 ** (seed - 5), seed)
        v, _ = run(linalg.neumann, H, b, steps=60)
        assert relative_error(v, np.linalg.solve(H, b)) < 1e-5
    assert not run(linalg.neumann, H, b * 0, steps=60)[0].any()


@pytest.mark.parametrize("spectrum", [[1, 2, 3, 4, 5, 9], [0, 0, 0, 0, 2, 9]])
def test_nystrom_is_exact_once_it_has_the_rank(spectrum):
    for seed in range(10):
        H, b = with_spectrum(spectrum, seed)
        v, info = run(linalg.nystrom, H, b, rank=SIZE + 1, rho=0.1, seed=seed)
        assert relative_error(v, np.linalg.solve(H + 0.1 * np.eye(SIZE), b)) < 1e-3
        assert info.residual < 1e-3


def test_nystrom_reports_negative_curvature():
    H, b = with_spectrum([-5, -2, -1, 1, 3, 8], 0)
    v, info = run(linalg.nystrom, H, b, rank=SIZE + 1, rho=0.1)
    assert info.status is Status.INDEFINITE
    assert np.isfinite(v).all()


def bowl(batch, hyper, model):
    return (0.5 * batch * model.y * model.y - hyper.x * model.y).sum()


def total(batch, hyper, model):
    return model.y.sum()


def quadratic(method):
    """The batch is H's diagonal, and the hypergradient is one over it."""
    hyper, model = Holder(x=[0, 0]), Holder(y=[0, 0])
    stock = nn.SGD(model.trainable_params(), 0.001)
    inner = boat.InnerOptimizer(model, bowl, stock, steps=1, check=False)
    descent = nn.SGD(hyper.trainable_params(), 1.0)
    return boat.OuterOptimizer(hyper, total, descent, inner, method=method)


@pytest.mark.parametrize(("diagonal", "status"), [([1, -2], "indefinite"), ([1, 0], "singular")])
def test_a_breakdown_warns_and_damping_mends_it(diagonal, status):
    outer, diagonal = quadratic(boat.CG(4)), np.array(diagonal, float)
    with pytest.warns(boat.ConvergenceWarning, match=f"{status}.*damping"):
        result = outer.step(diagonal, None)
    assert result.solve.status == status
    assert 0.5 < result.solve.residual < 2

    outer.method.damping = 3.0
    with warnings.catch_warnings():
        warnings.simplefilter("error", boat.ConvergenceWarning)
        assert outer.step(diagonal, None).solve.status == "converged"
    np.testing.assert_allclose(flat(outer.grads), 1 / (diagonal + 3), rtol=1e-5)


def test_the_minres_method_takes_an_indefinite_hessian():
    outer = quadratic(boat.MINRES(4))
    assert outer.step(np.array([1.0, -2.0]), None).solve.status == "converged"
    np.testing.assert_allclose(flat(outer.grads), [1, -0.5], rtol=1e-5)


@pytest.mark.parametrize("warm", [False, True])
def test_a_growing_neumann_series_names_a_step_that_converges(warm):
    series = boat.Neumann(40, step_size=0.1)
    outer, diagonal = quadratic(boat.AmIGO(series) if warm else series), np.array([1.0, 100.0])
    with pytest.raises(ValueError, match="grows") as caught:
        outer.step(diagonal, None)
    assert not flat([outer.model.x]).any()

    series.step_size = float(re.search(r"step_size=([\d.e-]+)", str(caught.value))[1])
    series.steps = 1000
    outer.step(diagonal, None)
    np.testing.assert_allclose(flat(outer.grads), [1, 0.01], rtol=1e-3)


def test_neumann_warns_of_negative_curvature():
    with pytest.warns(boat.ConvergenceWarning, match="indefinite"):
        quadratic(boat.Neumann(40, step_size=0.1)).step(np.array([1.0, -2.0]), None)


def test_a_warm_start_adds_up_to_an_exact_solve():
    outer, diagonal = quadratic(boat.AmIGO(boat.CG(1))), np.array([1.0, 3.0])
    residuals = [outer.step(diagonal, None).solve.residual for _ in range(30)]
    np.testing.assert_allclose(residuals[:4], 0.5 ** np.arange(1, 5), rtol=1e-4)
    np.testing.assert_allclose(flat(outer.grads), 1 / diagonal, rtol=1e-5)
