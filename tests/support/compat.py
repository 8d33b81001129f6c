"""The ridge problem, as a BOAT program states it."""

import numpy as np
from mindspore import Tensor, nn, ops
from support.problems import Ridge, flat

import boat_ms as boat

RATE, UPPER_RATE = 0.4, 0.5


def upper_loss(feed, upper_model, lower_model, weights=0.0, **kwargs):
    data, w = feed["data"], lower_model.w.reshape(-1, 1)
    if isinstance(data, Tensor):
        predicted = data @ w
    else:
        predicted = ops.SparseTensorDenseMatmul()(data.indices, data.values, data.shape, w)
    return 0.5 * ((predicted.reshape(-1) - feed["target"]) ** 2).mean() + weights


def lower_loss(feed, upper_model, lower_model, weights=0.0, **kwargs):
    penalty = 0.5 * (ops.exp(upper_model.x) * lower_model.w**2).sum()
    return upper_loss(feed, upper_model, lower_model, weights) + penalty


def gda_loss(ll_feed, ul_feed, upper_model, lower_model, weights=0.0, **kwargs):
    share, models = ll_feed["alpha"] ** 2, (upper_model, lower_model)
    return share * upper_loss(ul_feed, *models) + (1 - share) * lower_loss(ll_feed, *models)


def loss_config():
    names = {"lower_level_loss": "lower_loss", "upper_level_loss": "upper_loss"}
    names["gda_loss"] = "gda_loss"
    return {
        key: {"function": f"support.compat.{name}", "params": {"weights": 0.0}}
        for key, name in names.items()
    }


def feed(pair):
    return {"data": Tensor(pair[0].astype("f4")), "target": Tensor(pair[1].astype("f4"))}


class Program(Ridge):
    def __init__(self, seed=0, **config):
        super().__init__(seed)
        self.feeds = feed(self.train), feed(self.val)
        self.config = {
            "lower_iters": 3,
            "loss_log_path": None,
            "verbose": False,
            "inner_options": {"check": False},
            **self.objects(),
            **config,
        }

    def objects(self):
        w, x = self.model.trainable_params(), self.hyper.trainable_params()
        return {
            "lower_level_model": self.model,
            "upper_level_model": self.hyper,
            "lower_level_var": w,
            "upper_level_var": x,
            "lower_level_opt": nn.SGD(w, RATE),
            "upper_level_opt": nn.SGD(x, UPPER_RATE),
        }

    def problem(self):
        return boat.Problem(self.config, loss_config()).build_ll_solver().build_ul_solver()

    def arguments(self):
        """What BOAT gives a first-order operation."""
        return {
            "ll_objective": lower_loss,
            "lower_loop": self.config["lower_iters"],
            "ul_model": self.hyper,
            "ul_objective": upper_loss,
            "ll_model": self.model,
            "ll_var": [self.model.w],
            "ul_var": [self.hyper.x],
            "solver_config": self.config,
        }

    @property
    def x(self):
        return flat([self.hyper.x])

    @property
    def w(self):
        return flat([self.model.w])

    def slope(self, w):
        return self.val[0].T @ (self.val[0] @ w - self.val[1]) / len(self.val[0])

    def descended(self, x, w=None, steps=3, share=lambda k: 0.0):
        w = np.zeros(len(x)) if w is None else w
        for k in range(steps):
            w = w - RATE * (share(k) * self.slope(w) + (1 - share(k)) * self.gradient(x, w))
        return w
