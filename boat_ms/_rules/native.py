"""Driving any MindSpore optimizer as it is, with changeable settings and exact resume."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.experimental import optim

from boat_ms._mindspore import storage
from boat_ms._mindspore.optimizers import quiet, sub_cells, uncompiled
from boat_ms._rules.catalogue import entry_for, is_patched
from boat_ms._rules.families import Classic, Value, family_of
from boat_ms._rules.overrides import step_with
from boat_ms._rules.pure import PureUpdate, PureUpdates
from boat_ms._rules.settings import Settings
from boat_ms._rules.state import own_parameters, pack_attributes, unpack_attributes
from boat_ms._rules.stock import is_stock
from boat_ms._rules.trial import ignores
from boat_ms.errors import BoatTypeError, BoatValueError, CheckpointError

__all__ = ["NativeOptimizer"]

# These have no CPU kernel, or one that silently changes nothing.
_NOT_ON_CPU = ("mindspore.mint.", "mindspore.nn.optim.lamb", "mindspore.nn.optim.lars")


class NativeOptimizer:
    """Steps a MindSpore optimizer with given gradients.

    A compiled ``construct`` holds most settings as constants. From the first change to such a
    setting the step runs uncompiled, so the change takes effect and nothing is recompiled.

    Args:
        optimizer: From ``nn``, ``experimental.optim`` or ``mint.optim``, or a subclass.

    Attributes:
        parameters: The optimizer's parameters.
        groups: Indices into ``parameters``, in the order in which the user gave the groups.

    Raises:
        BoatTypeError: It is not an optimizer, or does not work on this device.
    """

    def __init__(self, optimizer: Any) -> None:
        self._family = family_of(optimizer)
        self._optimizer = optimizer
        self._title = type(optimizer).__name__
        origin = type(optimizer).construct.__module__
        if origin.startswith(_NOT_ON_CPU) and ms.get_context("device_target") == "CPU":
            raise BoatTypeError(
                f"{self._title} from {origin} does not update parameters on the CPU. "
                "Use SGD, Adam or AdamW from mindspore.experimental.optim, or nn.Adam."
            )
        self._settings = Settings(self._family)
        self.parameters: list[Parameter] = self._family.parameters
        self.groups: list[list[int]] = self._family.groups
        self._shapes = [p.shape for p in self.parameters]
        self._dtypes = [p.dtype for p in self.parameters]
        self._clashing: list[Parameter] | None = None
        self._uncompiled = False
        self._honoured: set[str] = set()
        self._counter = optimizer.global_step if isinstance(self._family, Classic) else None
        self._pure: PureUpdates | None = None
        if set(self._dtypes) == {ms.float32} and not vars(optimizer).get("use_parallel"):
            with suppress(BoatTypeError):  # It has no rule.
                self._pure = PureUpdates(entry_for(optimizer), self._family, self._settings)

    def pure_update(self) -> PureUpdate | None:
        """Return the next step as a pure rule, or None if only ``apply`` can take it."""
        if self._pure is None or is_patched(self._optimizer):
            return None
        self._settings.refresh()
        self._settings.require_rates(self._step() + 1)
        try:
            return self._pure.next()
        except BoatTypeError:  # Its options were changed to ones that have no rule.
            return None

    def apply(self, grads: Sequence[Tensor]) -> None:
        """Take one step, given one gradient per parameter."""
        gradients = self._checked(grads)
        settings = self._settings
        overriding = settings.values != settings.stock
        if overriding:
            settings.refresh()
        settings.require_rates(self._step() + 1)
        with quiet(), self._distinct_names():
            if overriding or self._uncompiled:
                with uncompiled(self._optimizer):
                    step_with(self._family, settings, gradients)
            else:
                self._optimizer(gradients)

    def set(self, name: str, value: float, group: int | None = None) -> None:
        """Set ``"lr"``, ``"momentum"`` (Adam's beta1) or ``"weight_decay"``, ending its schedule.

        Args:
            name: The setting.
            value: Its new value.
            group: The group's number, or None for all groups.
        """
        values = self._settings.proposed(name, value, group)
        if values == self._settings.values[name]:
            return
        self._check_honoured(name, values)
        self._settings.put(name, values)
        # `experimental.optim` would compile once more for every new value.
        self._uncompiled |= name != "lr" and not isinstance(self._family, Classic)

    def get(self, name: str, group: int = 0) -> float:
        """Return the value of a setting that the next step will use."""
        self._settings.refresh()
        return self._settings.get(name, group, self._step())

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the optimizer's state and settings, without the model's parameters."""
        return {
            "optimizer": self._kind(),
            "arrays": {place: np.array(p.asnumpy()) for place, p in self._state().items()},
            "attributes": pack_attributes(self._optimizer, self.parameters),
            "settings": self._settings.state_dict(),
            "uncompiled": self._uncompiled,
        }

    def check_state_dict(self, state: Any) -> None:
        """Raise :class:`CheckpointError` if ``load_state_dict`` would; change nothing."""
        if not (
            isinstance(state, Mapping)
            and isinstance(state.get("arrays"), Mapping)
            and isinstance(state.get("uncompiled"), bool)
        ):
            raise CheckpointError("The checkpoint does not hold an outer optimizer's state.")
        remedy = "Build the model and the optimizer as in the saved run."
        if state.get("optimizer") != self._kind():
            raise CheckpointError(
                f"The checkpoint is for {state.get('optimizer')}, not {self._kind()}. {remedy}"
            )
        own, arrays = self._state(), state["arrays"]
        if odd := own.keys() ^ arrays.keys():
            raise CheckpointError(
                f"Only one of the checkpoint and this {self._title} has the state "
                f"{min(map(str, odd))!r}. {remedy}"
            )
        for place, parameter in own.items():
            saved, now = arrays[place], parameter.asnumpy()
            if not isinstance(saved, np.ndarray | np.generic):
                raise CheckpointError(f"The checkpoint is damaged: {place!r} is not an array.")
            if (saved.shape, saved.dtype) != (now.shape, now.dtype):
                raise CheckpointError(
                    f"{self._title}'s state {place!r} is {now.dtype} {now.shape}, but "
                    f"{saved.dtype} {saved.shape} in the checkpoint. {remedy}"
                )
        unpack_attributes(state.get("attributes"), self._optimizer, self.parameters)
        for name, values in self._settings.parse(state.get("settings")).items():
            if values != self._family.read(name):
                try:
                    self._check_honoured(name, values)
                except BoatValueError as error:
                    raise CheckpointError(f"{error} {remedy}") from error

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of ``state_dict``. The steps that follow repeat bit for bit."""
        self.check_state_dict(state)
        optimizer = self._optimizer
        for place, parameter in self._state().items():
            storage.write(parameter, np.asarray(state["arrays"][place]))
        for name, value in unpack_attributes(
            state["attributes"], optimizer, self.parameters
        ).items():
            present = vars(optimizer).get(name)
            if isinstance(present, dict) and isinstance(value, dict):
                # In place, so that a defaultdict stays one.
                present.clear()
                present.update(value)
            else:
                vars(optimizer)[name] = value
        for name, values in self._settings.parse(state["settings"]).items():
            self._settings.put(name, values)
        self._uncompiled = state["uncompiled"]

    def state(self) -> list[Parameter]:
        """Return the Parameters in which the optimizer keeps its own state."""
        return list(self._state().values())

    def _kind(self) -> str:
        family = "nn" if isinstance(self._family, Classic) else "experimental.optim"
        return f"{self._title} ({', '.join([family, *self._family.switches()])})"

    def _step(self) -> int:
        return 0 if self._counter is None else self._counter.item()

    def _state(self) -> dict[str, Parameter]:
        return own_parameters(self._optimizer, self.parameters + self._family.holders())

    def _checked(self, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        gradients = list(grads)
        if len(gradients) != len(self.parameters):
            raise BoatValueError(
                f"{self._title} needs one gradient for each of its {len(self.parameters)} "
                f"parameters, but got {len(gradients)}."
            )
        for index, gradient in enumerate(gradients):
            if not isinstance(gradient, Tensor):
                raise BoatTypeError(
                    f"The gradient of {self.parameters[index].name!r} must be a Tensor, "
                    f"but got {type(gradient).__name__}."
                )
            if gradient.shape != self._shapes[index]:
                raise BoatValueError(
                    f"The gradient of {self.parameters[index].name!r} must have the shape "
                    f"{self._shapes[index]}, but has {gradient.shape}."
                )
            if gradient.dtype != self._dtypes[index]:
                gradients[index] = gradient.astype(self._dtypes[index])
        return tuple(gradients)

    def _check_honoured(self, name: str, values: list[Value]) -> None:
        """Refuse a setting that the step would silently ignore."""
        optimizer, cls = self._optimizer, type(self._optimizer)
        author = next(base for base in cls.__mro__ if "construct" in vars(base))
        classic = isinstance(self._family, Classic)
        reason = None
        if any(
            isinstance(c, nn.Optimizer | optim.Optimizer) for c in sub_cells(optimizer).values()
        ):
            reason = "it wraps another optimizer. Change the setting on that one"
        elif isinstance(optimizer, nn.AdaFactor) and (name != "lr" or optimizer.relative_step):
            reason = "only its lr can change, and only with relative_step=False"
        elif name == "lr" and isinstance(optimizer, nn.Rprop | optim.Rprop):
            reason = "it adapts its own step sizes, and takes the rate only as the first one"
        elif name == "momentum" and len(set(values)) > 1 and classic and not is_stock(author):
            reason = "it has one momentum for all groups. Set it for all of them"
        elif not (is_stock(author) or name in self._honoured) and ignores(self._family, name):
            reason = "its construct takes the same steps whatever the value"
        if reason:
            raise BoatValueError(f"The {name} of {self._title} cannot be set: {reason}.")
        self._honoured.add(name)

    @contextmanager
    def _distinct_names(self) -> Iterator[None]:
        """Rename Parameters that share a name for the step, as the compiler refuses them."""
        if self._clashing is None:
            own = own_parameters(self._optimizer, self.parameters)
            everything = self.parameters + list(own.values())
            first = {p.name: p for p in reversed(everything)}
            self._clashing = [p for p in everything if first[p.name] is not p]
        names = [p.name for p in self._clashing]
        for index, parameter in enumerate(self._clashing):
            parameter.name = f"{parameter.name}${index}"
        try:
            yield
        finally:
            for parameter, name in zip(self._clashing, names, strict=True):
                parameter.name = name
