"""A hook that may change a gradient is refused as soon as it is there."""

import pytest
from mindspore import nn, ops
from support.checked_problem import DATA, assert_right, build, scaled

import boat_ms as boat


def hooked(place):
    """A problem, and a function that puts a hook on a gradient in its inner loss."""
    layer, hooks = nn.Identity(), []

    def loss(batch, hyper, model):
        gap = layer(model.w - batch)
        for hook in hooks:
            if place == "tensor":
                gap.register_hook(hook)
            else:
                gap = ops.InsertGradientOf(hook)(gap)
        return 0.5 * (hyper.x * gap**2).sum()

    def each(hook):
        return lambda cell, grads, *_: (hook(grads[0]),)

    outer = build(loss, check=False)
    return outer, {
        "parameter": outer.inner.model.w.register_hook,
        "cell": lambda hook: layer.register_backward_hook(each(hook)),
        "result": lambda hook: layer.register_backward_pre_hook(each(hook)),
    }.get(place, hooks.append)


def clip(g):
    return g.clip(-100.0, 100.0)


def rescale(g):
    return g * min(1, 100 / float(abs(g).max()))


def reverse_when_large(g):
    return g if abs(g).max() < 100 else -g


def clip_when_large(g):
    if abs(g).max() > 100:
        return g / 2
    return g


def shout_when_large(g):
    if abs(g).max() > 100:
        print("large")
    return g


PLACES = ["parameter", "tensor", "cell", "result", "operation"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "hook",
    [
        clip,
        rescale,
        reverse_when_large,
        clip_when_large,
    ],
)
def test_a_hook_that_has_not_bitten_yet_is_refused(place, hook):
    outer, register = hooked(place)
    assert_right(outer, scaled(1))
    register(hook)
    with pytest.raises(boat.UnsupportedOperationError, match="gradient hook"):
        outer.step(DATA, None)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.filterwarnings("error::boat_ms.PerformanceWarning")
def test_a_hook_that_only_watches_is_accepted(place):
    outer, register = hooked(place)
    register(shout_when_large)
    assert_right(outer, scaled(1))


def test_a_hook_that_is_switched_on_later_is_refused_then():
    (outer, register), options = hooked("parameter"), {"reverse": False}
    register(lambda g: -g if options["reverse"] else None)
    assert_right(outer, scaled(1))
    options["reverse"] = True
    with pytest.raises(boat.UnsupportedOperationError, match="hook on Parameter 'w'"):
        outer.step(DATA, None)
