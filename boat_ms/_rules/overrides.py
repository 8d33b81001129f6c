"""Showing an uncompiled ``nn`` optimizer the settings that it has no room for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms
from mindspore import Tensor

from boat_ms._mindspore import storage
from boat_ms._rules.families import Classic, Family, Value
from boat_ms._rules.schedules import Schedule
from boat_ms._rules.settings import Settings

__all__ = ["step_with"]


def step_with(family: Family, settings: Settings, gradients: tuple[Tensor, ...]) -> None:
    """Run the optimizer's ``construct`` under the settings in force."""
    optimizer = family.optimizer
    if not isinstance(family, Classic):
        optimizer.construct(gradients)
        return
    changed = {name for name, values in settings.values.items() if values != settings.stock[name]}
    momenta = settings.values.get("momentum", [])
    if len(set(momenta)) > 1:
        with _shadowed(optimizer, _shadows(family, settings, {"lr", "weight_decay"})):
            _step_each_group(family, momenta, gradients)
    else:
        with _shadowed(optimizer, _shadows(family, settings, changed)):
            optimizer.construct(gradients)


def _step_each_group(family: Classic, momenta: list[Value], gradients: tuple[Tensor, ...]) -> None:
    """Step one group at a time, since an ``nn`` optimizer has a single momentum."""
    optimizer = family.optimizer
    per_parameter = {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, tuple) and len(value) == len(gradients)
    }
    step = optimizer.global_step.item()
    counters = [getattr(optimizer, name, None) for name in ("global_step", "beta2_power")]
    before = [(c, Tensor(c.asnumpy().copy())) for c in counters if c is not None]
    for group, momentum in zip(family.groups, momenta, strict=True):
        assert isinstance(momentum, float)
        for counter, value in before:
            storage.write(counter, value)
        if (power := getattr(optimizer, "beta1_power", None)) is not None:
            storage.write(power, Tensor(momentum**step, power.dtype).reshape(power.shape))
        shadows = {name: tuple(value[i] for i in group) for name, value in per_parameter.items()}
        with _shadowed(optimizer, shadows | _momentum(family, momentum)):
            optimizer.construct(tuple(gradients[i] for i in group))


@contextmanager
def _shadowed(optimizer: Any, shadows: dict[str, Any]) -> Iterator[None]:
    """Replace attributes for one step only, so the optimizer's compiled graph stays true to it."""
    attributes = vars(optimizer)
    originals = {name: attributes[name] for name in shadows if name in attributes}
    attributes.update(shadows)
    try:
        yield
    finally:
        for name in shadows:
            attributes.pop(name, None)
        attributes.update(originals)


def _momentum(family: Classic, value: Value) -> dict[str, Any]:
    name = str(family.momentum_name)
    old = getattr(family.optimizer, name)
    return {name: Tensor(value, old.dtype).reshape(old.shape) if isinstance(old, Tensor) else value}


def _shadows(family: Classic, settings: Settings, changed: set[str]) -> dict[str, Any]:
    optimizer = family.optimizer
    step = optimizer.global_step.item()

    def tensors(name: str, unit: float = 1.0) -> tuple[Tensor, ...]:
        found = {}
        for group, value in zip(family.groups, settings.values[name], strict=True):
            number = value(step) if isinstance(value, Schedule) else value
            found.update(dict.fromkeys(group, Tensor(number * unit, ms.float32)))
        return tuple(found[index] for index in range(len(found)))

    shadows: dict[str, Any] = {}
    if "lr" in changed:
        per_group = optimizer.is_group_lr or len(set(settings.values["lr"])) > 1
        rates = tensors("lr")
        shadows |= {"is_group_lr": per_group, "dynamic_lr": False}
        shadows["learning_rate"] = rates if per_group else rates[0]
    if "momentum" in changed:
        shadows |= _momentum(family, settings.values["momentum"][0])
    if "weight_decay" in changed:
        decays = tensors("weight_decay", optimizer.loss_scale)
        shadows |= {"exec_weight_decay": True, "dynamic_weight_decay": False}
        shadows["weight_decay"] = decays if optimizer.is_group else decays[0]
        if optimizer.is_group:
            shadows["decay_flags"] = (True,) * len(decays)
    return shadows
