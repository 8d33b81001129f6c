"""The transforms keep MindSpore's conventions, and have the guards and the errors of a loss."""

import types

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from scipy import optimize
from support.checked_problem import DATA, assert_right, build, quadratic

import boat_ms as boat
from boat_ms import func, op_utils
from boat_ms._engine.backends import Executable
from boat_ms._engine.frontend.lowering import LOWERINGS
from boat_ms._engine.ir import primitives as p
from boat_ms._support import tree

X, Y = Tensor([1.0, 2.0]), Tensor([0.5, -1.0])
W, U = Parameter([2.0, 3.0], name="w"), Parameter(0.5, name="u")
FROZEN = Parameter(3.0, name="frozen", requires_grad=False)
ROWS = Tensor(np.random.default_rng(0).normal(size=(5, 2)), ms.float32)


def one(x, y=1.0):
    return x * x * y * W * U * FROZEN


def two(x, y):
    return (x * y * W).sum(), ops.sin(x) * y


def assert_same(got, want):
    def outline(value):
        return tree.map(lambda tensor: tensor.shape, value, Tensor)

    assert outline(got) == outline(want)
    for a, b in zip(tree.leaves(got, Tensor), tree.leaves(want, Tensor), strict=True):
        np.testing.assert_allclose(a.asnumpy(), b.asnumpy(), rtol=1e-4, atol=1e-6)


def pulled(result, *cotangents):
    return result[0], result[1](*cotangents), *result[2:]


CALLS = [
    lambda t: t.grad(one)(X, y=Y),
    lambda t: t.grad(one, (1, 0))(X, Y),
    lambda t: t.grad(one, None, W)(X, 2.0),
    lambda t: t.grad(one, (0, 1), [W, FROZEN, U], return_ids=True)(X, Y),
    lambda t: t.grad(lambda w: w * W)(W),
    lambda t: t.grad(two)(X, Y),
    lambda t: t.grad(two, 0, [W], has_aux=True)(X, Y),
    lambda t: t.value_and_grad(two, None, [W], has_aux=True)(X, Y),
    lambda t: pulled(t.vjp(one, X, Y, weights=[W]), Y),
    lambda t: pulled(t.vjp(two, X, Y), Tensor(2.0), Y),
]
#: MindSpore compiles these, which is slow. Inside a trace, its own Python code for them runs.
COMPILED_CALLS = [
    lambda t: t.jvp(two, (X, Y), (Y, X)),
    lambda t: t.jvp(two, (X, Y), (Y, X), has_aux=True),
    lambda t: t.jacrev(two, (0, 1))(X, Y),
    lambda t: t.jacrev(two, 1, has_aux=True)(X, Y),
    lambda t: t.vmap(two, (0, None), (0, 1))(ROWS, Y),
]


def traced(function):
    """The result of a function when it runs inside a trace."""
    return func.value_and_grad(lambda x: (x, function()), has_aux=True)(Tensor(0.0))[0][1]


@pytest.mark.filterwarnings("ignore::boat_ms.PerformanceWarning")
@pytest.mark.parametrize("call", CALLS)
def test_a_change_of_one_name_gives_the_same_results(call):
    assert_same(call(func), want := call(ms))
    assert_same(traced(lambda: call(ms)), want)


@pytest.mark.parametrize("call", COMPILED_CALLS)
def test_mindspore_s_own_transforms_give_the_same_inside_a_trace(call):
    assert_same(traced(lambda: call(ms)), call(func))


@pytest.mark.slow
@pytest.mark.parametrize("call", COMPILED_CALLS)
def test_the_transforms_that_mindspore_compiles_give_the_same_results(call):
    assert_same(call(func), call(ms))


def cube(w):
    return (w**3).sum() / 3


def recorded(w):
    with op_utils.record_grad(w := w * 2):
        total = cube(w)
    return op_utils.grad_unused_zero(total, [w])[0] / 4


MADE_EARLIER = ms.grad(cube)


@pytest.mark.parametrize(
    "square",
    [
        MADE_EARLIER,
        lambda w: ms.grad(lambda: cube(w), None, [w])()[0],
        lambda w: ms.grad(lambda w: ms.grad(lambda w: (w**4).sum() / 12)(w).sum())(w * 1),
        lambda w: ops.GradOperation(sens_param=True)(lambda w: w * w / 2)(w * 1, w),
        lambda w: ms.vjp(lambda w: w * w / 2, w * 1)[1](w)[0],
        lambda w: ms.jvp(lambda w: w * w / 2, w * 1, w * 1)[1],
        lambda w: ms.jacfwd(cube)(w * 1),
        lambda w: ms.vmap(ms.grad(cube))(w * 1),
        lambda w: op_utils.grad_unused_zero(lambda: cube(w), [w])[0],
        recorded,
        func.grad(cube),
    ],
)
@pytest.mark.filterwarnings("error::boat_ms.PerformanceWarning")
def test_a_gradient_inside_a_loss_is_differentiated(square):
    outer = build(lambda b, h, m: quadratic(b, h, m) + (h.x * square(m.w)).sum())
    assert_right(outer, lambda x, w: x * (w - DATA) + 2 * x * w)


def network():
    net = nn.SequentialCell(nn.Dense(2, 4), nn.Tanh(), nn.Dense(4, 1))
    return net, net.trainable_params()


def test_compiled_per_sample_gradients_and_hessian_products():
    net, weights = network()

    def loss(x):
        return (net(x) ** 2).sum()

    rows = [ms.grad(loss, None, weights)(row) for row in ROWS]
    per_sample = func.vmap(func.grad(loss, None, weights))(ROWS)
    assert_same(per_sample, tuple(map(ops.stack, zip(*rows, strict=True))))
    before = Executable.compilations
    func.vmap(func.grad(loss, None, weights))(ROWS * 2)
    assert Executable.compilations == before
    product = func.hvp(lambda x: ((x @ W) ** 2).sum() / 2 + U * W.sum(), [W, U])
    assert_same(product([Y, U * 2], ROWS), (ROWS.T @ (ROWS @ Y) + 1, Y.sum()))


def test_maml_by_functional_call():
    dense = nn.Dense(2, 1, has_bias=False)
    x, start = ROWS.asnumpy().astype(float), dense.weight.asnumpy().copy()

    def loss(values):
        return ((func.functional_call(dense, values, ROWS) - 1) ** 2).sum() / 2

    def adapted():
        values = {"weight": dense.weight * 1}
        return loss({dense.weight: values["weight"] - 0.1 * func.grad(loss)(values)["weight"]})

    end = start - 0.1 * (x @ start.T - 1).T @ x
    want = (x @ end.T - 1).T @ x @ (np.eye(2) - 0.1 * x.T @ x)
    np.testing.assert_allclose(func.grad(adapted, None, dense.weight)().asnumpy(), want, rtol=1e-4)
    assert_same(
        ms.grad(lambda w: loss({"weight": w}))(Y[None]),
        func.grad(loss)({"weight": Y[None]})["weight"],
    )
    np.testing.assert_array_equal(dense.weight.asnumpy(), start)


def test_an_ensemble_of_cells():
    cells = nn.CellList([nn.Dense(2, 3) for _ in range(5)])
    assert_same(func.vmap(cells)(ROWS), ops.stack([c(x) for c, x in zip(cells, ROWS, strict=True)]))


def test_a_recurrent_layer_takes_other_values():
    first, second, x = nn.GRU(2, 3), nn.GRU(2, 3), ROWS[:, None]
    values = dict(zip(first.trainable_params(), second.trainable_params(), strict=True))
    assert_same(func.functional_call(first, values, x)[0], second(x)[0])


def lambert(x):
    return optimize.newton(lambda y: y * np.exp(y) - x.asnumpy(), np.ones(x.shape))


@pytest.mark.filterwarnings("error::boat_ms.BoatWarning")
def test_a_compiled_solver_is_differentiated_to_any_order():
    solve = func.implicit(lambda y, x: y * ops.exp(y) - x, lambert)
    curvature = func.grad(lambda x: func.grad(solve)(x).sum())
    for x in X, X * 2:
        y = lambert(x)
        np.testing.assert_allclose(solve(x).asnumpy(), y, rtol=1e-5)
        want = -np.exp(-2 * y) * (y + 2) / (1 + y) ** 3
        np.testing.assert_allclose(curvature(x).asnumpy(), want, rtol=1e-4)
    assert_same(func.grad(func.vmap(solve))(X), func.grad(solve)(X))


@pytest.mark.filterwarnings("ignore::boat_ms.PerformanceWarning")
def test_a_solver_may_hold_tensors_of_the_function_around_it():
    def solution(a):
        matrix = a + 3 * ops.eye(2)
        return func.implicit(
            lambda y, b: matrix @ y - b, lambda b: np.linalg.solve(matrix.asnumpy(), b.asnumpy())
        )(X).sum()

    slope = func.grad(solution)
    for a in ROWS[:2], ROWS[2:4]:
        inverse = np.linalg.inv(a.asnumpy() + 3 * np.eye(2))
        want = -np.outer(inverse.sum(0), inverse @ X.asnumpy())
        np.testing.assert_allclose(slope(a).asnumpy(), want, rtol=1e-4)


def test_a_solver_serves_inside_a_loss():
    root = func.implicit(lambda y, x: y**3 - x, lambda x: np.cbrt(x.asnumpy()))
    outer = build(lambda b, h, m: quadratic(b, h, m) + (root(h.x + m.w**2)).sum())
    assert_right(outer, lambda x, w: x * (w - DATA) + 2 * w / 3 * (x + w**2) ** (-2 / 3))


def test_a_solver_that_finds_no_root_warns():
    with pytest.warns(boat.ConvergenceWarning, match="not near zero"):
        func.grad(func.implicit(lambda y, x: y * y - x, lambda x: x + 1))(X)


def test_changes_are_followed():
    options, weight = types.SimpleNamespace(scale=1.0), Parameter(1.0)

    def slope_for(shift):
        return func.grad(func.grad(lambda x, k: options.scale * shift * k * weight * x**2 / 2))

    slope = slope_for(1.0)
    assert slope(Tensor(1.0), 2.0) == 2
    options.scale = 3.0
    ops.assign(weight, Tensor(5.0))
    assert [float(f(Tensor(1.0), 0.5)) for f in (slope, slope_for(2.0), slope_for(1.0))] == [
        7.5,
        15,
        7.5,
    ]


def test_a_pullback_sees_the_values_of_its_forward_pass():
    weight, dropout = Parameter(np.ones(64, "f")), nn.Dropout(p=0.5).set_train()
    value, pull_back = func.vjp(lambda x: dropout(x * weight), ops.ones(64))
    ops.assign(weight, weight * 2)
    assert_same(pull_back(ops.ones(64)), (value,))


def test_dropout_differs_among_rows_and_calls_and_statistics_move():
    masks = func.vmap(func.grad(nn.Dropout(p=0.5).set_train()))
    rows = np.concatenate([masks(ops.ones((3, 64))).asnumpy() for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 6
    norm = nn.BatchNorm1d(2).set_train()
    func.grad(norm)(ROWS)
    assert_same(norm.moving_mean * 1, 0.1 * ROWS.mean(0))


@pytest.mark.filterwarnings("ignore::boat_ms.PerformanceWarning")
def test_python_numbers_and_branches_work():
    slope = func.grad(lambda x, chance: ops.dropout(x, chance) * (x if x > 0 else -x))
    assert [float(slope(Tensor(x), 0.0)) for x in (1.0, -2.0, 3.0)] == [2, 4, 6]


def test_an_operation_with_no_rule_is_differentiated_twice(monkeypatch):
    monkeypatch.delitem(LOWERINGS, "Sin")
    assert_same(func.grad(func.grad(ops.sin))(X), -ops.sin(X))


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda call, x: p.sin(x), "value differs .* first at Tanh"),
        (lambda call, x: p.tanh((x + p.stop_gradient(x)) / 2), "disagree about Tanh"),
    ],
)
def test_the_self_check_reaches_a_function_inside_a_gradient(lowering, message, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Tanh", lowering)
    layer = nn.Tanh()
    with pytest.raises(boat.SelfCheckError, match=message):
        build(lambda b, h, m: quadratic(b, h, m) + ms.grad(layer)(m.w * 1).sum()).step(DATA, None)


class Closed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = weight = Parameter(1.0)
        self.scale = lambda x: x * weight

    def construct(self, x):
        return self.scale(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: func.grad(one, None), "cannot both be None"),
        (lambda: func.grad(3), "must be a function"),
        (lambda: func.grad(one, None, nn.Dense(1, 1)), "trainable_params"),
        (lambda: func.grad(one, 2)(X), "given 1 positional"),
        (lambda: func.grad(lambda x: x * x)(Tensor(3)), "no floating-point Tensor"),
        (lambda: func.grad(lambda x: 1.0)(X), "returned float"),
        (lambda: func.grad(one, has_aux=True)(X), "tuple of several"),
        (lambda: func.hvp(one, [W])([X], X), "needs one number"),
        (lambda: func.hvp(cube, [W])([ROWS], X), "one vector for each weight"),
        (lambda: func.jvp(one, X, ROWS), "one tangent for each input"),
        (lambda: func.vmap(one)(X, ROWS), "one length"),
        (lambda: func.vmap(one, (0, 0, 0))(X, Y), "3 entries for 2"),
        (lambda: func.vmap(lambda x: x if x > 1 else -x)(X), "under vmap reads a value"),
        (lambda: func.functional_call(nn.ReLU(), {W: X}, X), "holds no Parameter 'w'"),
        (lambda: func.functional_call(Closed(), {"weight": U}, X), "such as a closure"),
        (lambda: func.implicit(lambda y, x: y.sum(), lambda x: x)(X), "one equation for each"),
        (lambda: op_utils.grad_unused_zero(func.grad(cube), [X * 1]), "eager gradient"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(boat.BoatError, match=message):
        call()
