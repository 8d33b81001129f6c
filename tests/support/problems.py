"""Small problems with known answers."""

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import boat_ms as boat


class Holder(nn.Cell):
    """A Cell with the given Parameters as attributes."""

    def __init__(self, **values):
        super().__init__()
        for name, value in values.items():
            setattr(self, name, Parameter(Tensor(np.asarray(value, np.float32)), name=name))


def flat(tensors):
    return np.concatenate([np.ravel(t.asnumpy()) for t in tensors]).astype(np.float64)


def relative_error(got, want):
    return np.linalg.norm(np.ravel(got) - np.ravel(want)) / np.linalg.norm(want)


def central_difference(function, x, step=1e-6):
    """The gradient of a float64 function."""
    x = np.asarray(x, np.float64)
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([(function(x + m) - function(x - m)) / (2 * step) for m in moves])


def ridge_loss(batch, hyper, model):
    return val_loss(batch, hyper, model) + 0.5 * (ops.exp(hyper.x) * model.w**2).sum()


def val_loss(batch, hyper, model):
    return 0.5 * ((batch[0] @ model.w - batch[1]) ** 2).mean()


class Ridge:
    """Ridge regression with a log-penalty for each feature, and its float64 closed forms."""

    def __init__(self, seed=0, features=4, samples=30):
        random = np.random.default_rng(seed)
        truth = random.normal(size=features)
        inputs = random.normal(size=(2, samples, features))
        targets = inputs @ truth + 0.3 * random.normal(size=(2, samples))
        self.train, self.val = zip(inputs, targets, strict=True)
        self.x0 = random.normal(-1, 0.3, features)
        self.model, self.hyper = Holder(w=np.zeros(features)), Holder(x=self.x0)

    def hessian(self, x):
        return self.train[0].T @ self.train[0] / len(self.train[0]) + np.diag(np.exp(x))

    def gradient(self, x, w):
        return self.hessian(x) @ w - self.train[0].T @ self.train[1] / len(self.train[0])

    def solution(self, x):
        return np.linalg.solve(self.hessian(x), -self.gradient(x, np.zeros(len(x))))

    def outer_loss(self, w):
        return 0.5 * np.mean((self.val[0] @ w - self.val[1]) ** 2)

    def hypergradient(self, x=None):
        x = self.x0 if x is None else x
        w = self.solution(x)
        slope = self.val[0].T @ (self.val[0] @ w - self.val[1]) / len(self.val[0])
        return -np.exp(x) * w * np.linalg.solve(self.hessian(x), slope)

    def build(
        self, method=None, *, inner_optimizer=None, outer_optimizer=None, outer=None, **inner
    ):
        """``inner`` are the InnerOptimizer's options, and ``outer`` a dict of the other's."""
        w, x = self.model.trainable_params(), self.hyper.trainable_params()
        inner_optimizer = nn.SGD(w, 0.4) if inner_optimizer is None else inner_optimizer(w)
        outer_optimizer = nn.Adam(x, 0.05) if outer_optimizer is None else outer_optimizer(x)
        level = boat.InnerOptimizer(self.model, ridge_loss, inner_optimizer, **inner)
        return boat.OuterOptimizer(
            self.hyper, val_loss, outer_optimizer, level, method=method, **(outer or {})
        )
