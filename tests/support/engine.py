"""Drives the engine without an optimizer."""

import numpy as np
from mindspore import Parameter, Tensor

from boat_ms._bilevel.loss import Key, Loss
from boat_ms._engine.frontend import batch as batches
from boat_ms._engine.transforms.space import Space


def parameter(value, name="p"):
    return Parameter(Tensor(np.asarray(value, np.float32)), name=name)


def objective(call, inner, outer=(), batch=None, *, model=None, mode="compiled", check=True):
    """``call(batch, None, model)`` as an Objective, with the present x and y."""
    x, y = Space(outer), Space(inner)
    loss = Loss(call, None, model, x, y, "the loss", mode=mode, check=check)
    return loss.bind(batches.take_apart(batch), Key((0,))), x.read(), y.read()
