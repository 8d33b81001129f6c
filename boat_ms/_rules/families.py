"""Where each of MindSpore's two optimizer families keeps its groups and settings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import mindspore as ms
from mindspore import Parameter, Tensor, nn
from mindspore.experimental import optim

from boat_ms._mindspore import storage
from boat_ms._mindspore.optimizers import registered_parameters
from boat_ms._rules.schedules import Computed, Listed, Schedule, single
from boat_ms._rules.stock import stock_attributes
from boat_ms.errors import BoatRuntimeError, BoatTypeError, BoatValueError

__all__ = ["Classic", "Experimental", "Family", "Value", "family_of"]

Value: TypeAlias = float | Schedule


class Family(ABC):
    """Reads and writes ``"lr"``, ``"momentum"`` and ``"weight_decay"`` on a stock optimizer.

    Attributes:
        parameters: In the order in which the optimizer takes gradients.
        groups: Indices into ``parameters``, in the order in which the user gave the groups.
        ordered: Whether that order is known.
        names: The settings that this optimizer has.
        beta: Whether its momentum is the beta1 of a running mean.
    """

    groups: list[list[int]]
    names: tuple[str, ...]
    beta: bool
    ordered = True

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.parameters: list[Parameter] = list(optimizer.parameters)
        if len({id(p) for p in self.parameters}) < len(self.parameters):
            raise BoatValueError("The optimizer holds a parameter twice. List each one once.")

    @abstractmethod
    def read(self, name: str) -> list[Value]:
        """Return the optimizer's present value for each group."""

    @abstractmethod
    def write(self, name: str, values: Sequence[Value]) -> None:
        """Store those of the groups' values that the optimizer will honour as it stands."""

    @abstractmethod
    def holders(self) -> list[Parameter]:
        """Return the Parameters that hold settings rather than state."""

    @abstractmethod
    def switches(self) -> list[str]:
        """Return the names of the options that are on, such as ``nesterov``."""

    def rounded(self, name: str, value: float) -> float:
        """Return a value as it would read back."""
        return single(value)


def _assign(parameter: Parameter, value: float) -> None:
    storage.write(parameter, Tensor(value, parameter.dtype).reshape(parameter.shape))


class Classic(Family):
    """``mindspore.nn``, which spreads the groups' settings over per-parameter tuples."""

    def __init__(self, optimizer: nn.Optimizer) -> None:
        super().__init__(optimizer)
        self._undo_shadowing()
        self.groups = (
            self._find_groups() if optimizer.is_group else [[*range(len(self.parameters))]]
        )
        own = {id(p) for p in self.parameters}
        found = {name: getattr(optimizer, name, None) for name in ("momentum", "beta1")}
        names = [
            name
            for name, value in found.items()
            if isinstance(value, float | Tensor) and id(value) not in own
        ]
        self.momentum_name = names[0] if names else None
        self.beta = self.momentum_name == "beta1"
        self.names = ("lr", "momentum", "weight_decay") if names else ("lr", "weight_decay")
        self._rates_of: Any = None
        self._schedules: dict[int, tuple[Any, Schedule]] = {}

    def read(self, name: str) -> list[Value]:
        optimizer = self.optimizer
        if name == "lr":
            return [self._value(holder, 1.0) for holder in self.rates()]
        if name == "momentum":
            momentum = getattr(optimizer, str(self.momentum_name))
            return [self._value(momentum, 1.0)] * len(self.groups)
        decay = optimizer.weight_decay
        holders = [decay[group[0]] for group in self.groups] if type(decay) is tuple else [decay]
        values = [self._value(holder, optimizer.loss_scale) for holder in holders]
        return values * (len(self.groups) // len(values))

    def write(self, name: str, values: Sequence[Value]) -> None:
        holders: list[Any] = []
        if name == "lr":
            holders = self.rates()
        elif name == "momentum":
            holders = [getattr(self.optimizer, str(self.momentum_name))] * len(values)
        for holder in {id(h): h for h in holders if isinstance(h, Parameter)}.values():
            wanted = {value for h, value in zip(holders, values, strict=True) if h is holder}
            value = wanted.pop()
            listed = name == "lr" and holder.ndim
            if not wanted and not listed and isinstance(value, float):
                _assign(holder, value)

    def holders(self) -> list[Parameter]:
        found = self.rates() + [getattr(self.optimizer, self.momentum_name or "momentum", None)]
        return [holder for holder in found if isinstance(holder, Parameter)]

    def switches(self) -> list[str]:
        arguments = getattr(self.optimizer, "init_args", {})
        return sorted(name for name, value in arguments.items() if value is True)

    def rates(self) -> list[Any]:
        """Return each group's learning rate: a Parameter with one or many values, or a Cell."""
        optimizer = self.optimizer
        if self._rates_of is not optimizer.learning_rate:
            firsts = [self.parameters[group[0]] for group in self.groups]
            self._rates: list[Any] = optimizer.get_lr_parameter(firsts)
            self._rates_of = optimizer.learning_rate
        return self._rates

    def _value(self, holder: Any, unit: float) -> Value:
        if isinstance(holder, float | int):
            return single(holder / unit)
        listed = isinstance(holder, Parameter) and holder.ndim == 1 and self.optimizer.dynamic_lr
        if isinstance(holder, Tensor) and not listed:
            return single(holder.item() / unit)
        if id(holder) not in self._schedules:
            made = Listed(holder) if listed else Computed(holder, unit)
            self._schedules[id(holder)] = holder, made
        schedule = self._schedules[id(holder)][1]
        schedule.refresh()
        return schedule

    def _find_groups(self) -> list[list[int]]:
        optimizer = self.optimizer
        # The constructor makes one weight decay object per group, and repeats it per parameter.
        members: dict[int, list[int]] = {}
        for index, decay in enumerate(optimizer.group_weight_decay):
            members.setdefault(id(decay), []).append(index)
        groups = list(members.values())
        if not optimizer.is_group_params_ordered or len(groups) == 1:
            return groups
        given = getattr(optimizer, "init_params", {}).get("params")
        if isinstance(given, list | tuple):
            place = {id(p): n for n, group in enumerate(given) for p in group.get("params", ())}
            if all(id(p) in place for p in self.parameters):
                return sorted(groups, key=lambda group: place[id(self.parameters[group[0]])])
        # Some optimizers forget their arguments, but a group's own rate is named after its place.
        last = len(groups) + 1
        places = []
        for group in groups:
            rate = optimizer.get_lr_parameter(self.parameters[group[0]])
            number = getattr(rate, "name", "").partition("learning_rate_group_")[2]
            places.append(int(number) if number.isdigit() else last)
        self.ordered = last not in places or sorted(places)[:-1] == [*range(len(groups) - 1)]
        return [group for _, group in sorted(zip(places, groups, strict=True))]

    def _undo_shadowing(self) -> None:
        """Give back the attributes that the model's parameters took over by their names."""
        optimizer = self.optimizer
        table = registered_parameters(optimizer)
        shadowed = _shadowed(optimizer, self.parameters)
        restored = {}
        for name in shadowed:
            rate = getattr(optimizer, "init_learning_rate", None)
            if name == "global_step":
                restored[name] = Tensor([0], ms.int32)
            elif name == "learning_rate" and isinstance(rate, float | int):
                restored[name] = Tensor(rate, ms.float32)
            else:
                raise _name_taken(optimizer, name)
        for name, value in restored.items():
            table[f"model.{name}"] = table[name]
            table[name] = Parameter(value, name=name)


def _shadowed(optimizer: Any, parameters: list[Parameter]) -> list[str]:
    own = {id(p) for p in parameters}
    names = [n for n, p in registered_parameters(optimizer).items() if id(p) in own]
    taken = stock_attributes(optimizer)
    return [name for name in names if name in taken and name not in vars(optimizer)]


def _name_taken(optimizer: Any, name: str) -> BoatValueError:
    return BoatValueError(
        f"A parameter is named {name!r}, and {type(optimizer).__name__} takes it for its own "
        "attribute of that name, which it may already have overwritten. Give the Parameter "
        "another name and build the model and the optimizer again."
    )


class Experimental(Family):
    """``mindspore.experimental.optim`` and ``mint.optim``, which keep a dict per group."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        super().__init__(optimizer)
        for name in _shadowed(optimizer, self.parameters):
            raise _name_taken(optimizer, name)
        starts = optimizer.group_start_id
        self.groups = [[*range(a, b)] for a, b in pairwise(starts)]
        self.beta = "betas" in optimizer.defaults
        has = {*optimizer.defaults, "lr", *(["momentum"] if self.beta else [])}
        self.names = tuple(name for name in ("lr", "momentum", "weight_decay") if name in has)

    def read(self, name: str) -> list[Value]:
        groups = self.optimizer.param_groups
        if len(groups) != len(self.groups):
            raise BoatRuntimeError(
                "The optimizer's groups have changed since it was handed over. Build it with all "
                "of its groups: MindSpore makes no state for a group that is added later."
            )
        if name == "lr":
            # The optimizer prefers a float that was put in the dict to its own Parameter.
            return [
                single(group["lr"] if isinstance(group["lr"], float) else rate.item())
                for group, rate in zip(groups, self.optimizer.lrs, strict=True)
            ]
        if name == "momentum" and self.beta:
            return [float(group["betas"][0]) for group in groups]
        return [float(group[name]) for group in groups]

    def write(self, name: str, values: Sequence[Value]) -> None:
        optimizer = self.optimizer
        for group, rate, value in zip(optimizer.param_groups, optimizer.lrs, values, strict=True):
            assert isinstance(value, float)
            if name == "lr":
                _assign(rate, value)
                group["lr"] = rate
                if "lr_float" in group:
                    group["lr_float"] = value
            elif name == "momentum" and self.beta:
                group["betas"] = (value, *group["betas"][1:])
            else:
                group[name] = value

    def holders(self) -> list[Parameter]:
        return list(self.optimizer.lrs)

    def switches(self) -> list[str]:
        groups = self.optimizer.param_groups
        return sorted({name for group in groups for name, value in group.items() if value is True})

    def rounded(self, name: str, value: float) -> float:
        return single(value) if name == "lr" else value


def family_of(optimizer: Any) -> Family:
    """Return the reader for an optimizer."""
    if isinstance(optimizer, nn.Optimizer):
        return Classic(optimizer)
    if isinstance(optimizer, optim.Optimizer):
        return Experimental(optimizer)
    raise BoatTypeError(
        "Expected an optimizer from mindspore.nn or mindspore.experimental.optim, such as "
        f"nn.Adam(model.trainable_params(), 0.01), but got {type(optimizer).__name__}."
    )
