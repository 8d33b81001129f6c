"""Real optimizers on a problem so plain that every figure has a closed form."""

import numpy as np
from mindspore import nn, ops
from support.problems import Holder

import boat_ms as boat
from boat_ms.callbacks import Event, Phase, handles

BATCH = np.ones((2, 3), np.float32)


def outer_loss(batch, hyper, model):
    return 0.5 * boat.op_utils.l2_reg([hyper.w, hyper.b]) * batch.mean()


def inner_loss(batch, hyper, model):
    return 0.5 * boat.op_utils.l2_reg([model.w, model.b])


def loss_at(step):
    """Either loss on ``step``: 7 at first, and 0.9² of it after each update."""
    return 7 * 0.81 ** (step - 1)


class SGD(nn.Optimizer):
    """It has nothing to compile, unlike the stock one."""

    def construct(self, grads):
        rate = self.get_lr()
        for parameter, grad in zip(self.parameters, grads, strict=True):
            ops.assign(parameter, parameter - rate * grad)


class Run(boat.OuterOptimizer):
    """Gradient descent on ½‖θ‖² on both levels, with two inner steps for each outer one."""

    def __init__(self, callbacks=(), *, inner=(), lr=0.1, loss=outer_loss):
        hyper, model = Holder(w=[1, -2], b=[3]), Holder(w=[1, -2], b=[3])
        stock = nn.SGD(model.trainable_params(), 0.1)
        level = boat.InnerOptimizer(
            model, inner_loss, stock, steps=2, callbacks=inner, check=False, seed=0
        )
        optimizer = SGD(lr, hyper.trainable_params())
        super().__init__(hyper, loss, optimizer, level, method=boat.CG(1), callbacks=callbacks)
        self.data = [(BATCH, BATCH)]

    def one(self, train=BATCH, val=BATCH):
        self.step(train, val)
        return self

    def run(self, steps, *, epochs=1, validation=None):
        """Fit for epochs of so many steps."""
        options = {"epochs": epochs, "validation": validation, "progress": False}
        self.fit(self.data, steps_per_epoch=steps, **options)
        return self

    def loaded(self, path):
        self.load(path)
        return self


class Reported(boat.Callback):
    """Puts figures into each outer step's metrics. A list gives one for each step."""

    order = -100

    def __init__(self, figures=(), **more):
        super().__init__()
        self.figures = dict(figures, **more)

    @handles(Event.BACKWARD_END, phase=Phase.OUTER)
    def report(self, event, phase, optimizer):
        for name, value in self.figures.items():
            now = value[optimizer.step_count - 1] if isinstance(value, list) else value
            optimizer.metrics[name] = now
