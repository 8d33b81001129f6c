"""What the tests of the optimizers share. Equal shapes and step counts share their graphs."""

import numpy as np
from mindspore import nn, ops
from support.problems import Holder, Ridge, flat, relative_error

import boat_ms as boat


class Descent(nn.Optimizer):
    """Gradient descent with nothing to compile, for tests that are not about the outer update."""

    def __init__(self, parameters, rate=0.1):
        super().__init__(rate, parameters)

    def construct(self, grads):
        rate = self.get_lr()
        for parameter, grad in zip(self.parameters, grads, strict=True):
            ops.assign(parameter, parameter - rate * grad)


def ridge(method=None, *, steps=3, **options):
    """The ridge problem, and an optimizer for it."""
    problem = Ridge()
    options = {"check": False, "outer_optimizer": Descent} | options
    return problem, problem.build(method, steps=steps, **options)


def descend(problem, x, rates, w=None):
    """Gradient descent on the inner ridge loss, in float64."""
    w = np.zeros(len(x)) if w is None else w
    for rate in rates:
        w = w - rate * problem.gradient(x, w)
    return w


def fit_loss(batch, hyper, model):
    return 0.5 * ((batch[0] @ model.w + model.b - batch[1]) ** 2).mean()


def penalised_loss(batch, hyper, model):
    return fit_loss(batch, hyper, model) + 0.5 * (ops.exp(hyper.x) * model.w**2).sum()


class Affine:
    """A linear model with a bias, for what needs two parameters. ``y`` is (w, b)."""

    def __init__(self):
        self.data = Ridge()
        self.train, self.val, self.x0 = self.data.train, self.data.val, self.data.x0
        self.y0 = np.array([0.5, -0.25, 0.125, 1.0, -0.5])
        self.model, self.hyper = Holder(w=self.y0[:4], b=self.y0[4:]), self.data.hyper

    @staticmethod
    def loss(batch, y):
        return 0.5 * np.mean((batch[0] @ y[:4] + y[4] - batch[1]) ** 2)

    @staticmethod
    def gradient(batch, y, x=None):
        error = batch[0] @ y[:4] + y[4] - batch[1]
        penalty = 0 if x is None else np.exp(x) * y[:4]
        return np.append(batch[0].T @ error / len(error) + penalty, error.mean())

    def build(self, optimizer, method=None, *, outer_parameters=None, **inner):
        inner = {"steps": 3, "check": False} | inner
        level = boat.InnerOptimizer(self.model, penalised_loss, optimizer, **inner)
        parameters = outer_parameters or self.hyper.trainable_params()
        return boat.OuterOptimizer(self.hyper, fit_loss, Descent(parameters), level, method=method)


def assert_close(got, want, tolerance=1e-4):
    got = flat(got) if isinstance(got, list) else got
    assert relative_error(got, want) < tolerance, (got, want)


def values(level):
    return flat(level.trainable_variables())


def snapshot(outer, folder):
    """Everything that a checkpoint holds, as bytes."""
    outer.save(folder / "snapshot.ckpt")
    return (folder / "snapshot.ckpt").read_bytes()
