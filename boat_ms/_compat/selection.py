"""Finds the operations that a configuration names, and checks that they go together."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from boat_ms import methods
from boat_ms._compat import keys, values
from boat_ms._compat.builtin import Builtin, name_of
from boat_ms._compat.values import StatusError
from boat_ms.errors import BoatValueError, BoatWarning
from boat_ms.methods import Method

#: Each operation's class, by its name.
REGISTRY: dict[str, Any] = {}
LIBRARIES = {
    "fo_op": ("VSO", "VFO", "MESO", "PGDO", "ALTO", "GAFFO"),
    "gm_op": ("NGD", "GDA", "DI", "DM"),
    "na_op": ("RAD", "RGT", "PTT", "FD", "CG", "NS", "IGA", "IAD", "FOA"),
}
_MODIFIERS = ("PTT", "RGT", "FOA")
_PROTOCOLS = {"gm_op": "optimize", "na_op": "compute_gradients"}


def known() -> dict[str, Any]:
    """Every class that a configuration can name. BOAT's names come before the native ones."""
    taken = {name.upper() for name in REGISTRY}
    native = {name: methods.lookup(name) for name in methods.names() if name.upper() not in taken}
    return native | REGISTRY


def listed(config: Mapping[str, Any], key: str) -> list[Any]:
    """The names, or native methods, under ``key`` or another spelling of it."""
    other, older = key.replace("_op", "_ol"), keys.OLDER_KEYS[key]
    first, second, third = (_as_list(word, config.get(word)) for word in (key, other, older))
    if _disagree(first or second, third):
        raise BoatValueError(
            f"config[{key if first else other!r}] is {first or second}, but config[{older!r}], its "
            f"older spelling, is {third}. Remove one."
        )
    if _disagree(first, second):
        warnings.warn(
            f"config[{other!r}] is ignored, since config[{key!r}] is set too, to {first}.",
            BoatWarning,
            stacklevel=2,
        )
    return first or second or third


def _disagree(one: list[Any], other: list[Any]) -> bool:
    return bool(one and other) and {*map(keys.canonical, one)} != {*map(keys.canonical, other)}


def _as_list(key: str, value: Any) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    items = [item for item in items if item is not None and item != ""]
    if not all(isinstance(item, str | Method) for item in items):
        raise values.wrong(f"config[{key!r}]", value, "a name, a list of names or null")
    return items


def mentions(config: Mapping[str, Any], key: str, name: str) -> bool:
    return name in map(keys.canonical, listed(config, key))


def resolve(config: Mapping[str, Any], key: str, names: Sequence[Any] | None = None) -> list[Any]:
    """For each name under ``key``, an operation's class or a native method."""
    names = listed(config, key) if names is None else _as_list(key, names)
    found: list[Any] = []
    for item in [name if isinstance(name, Method) else _named(config, key, name) for name in names]:
        if item not in found:
            found.append(item)
    if key == "fo_op" and len(found) > 1:
        raise values.wrong("config['fo_op']", names, "one operation")
    return found


def _named(config: Mapping[str, Any], key: str, name: str) -> Any:
    classes = known()
    alike = [word for word in classes if word.upper() == name.strip().upper()]
    alike = alike or [word for word in classes if word == keys.canonical(name)]
    allowed = f"config[{key!r}] takes {', '.join(LIBRARIES[key])}"
    allowed += "." if key == "gm_op" else ", or a registered class."
    if name not in alike and len(alike) != 1:
        hint = values.nearest(name, LIBRARIES[key]) or values.nearest(name, classes)
        raise BoatValueError(f"The operation {name!r} is not registered.{hint} {allowed}")
    name = name if name in alike else alike[0]
    cls = classes[name]
    if issubclass(cls, Method) and key != "gm_op":
        return _native(config, name, cls)
    if issubclass(cls, Builtin) and name_of(cls) not in LIBRARIES[key]:
        home = next(word for word, members in LIBRARIES.items() if name_of(cls) in members)
        raise BoatValueError(f"{name} belongs in config[{home!r}]. {allowed}")
    if key == "fo_op":
        optimize = getattr(cls, "optimize", None)
        if not callable(optimize) or getattr(optimize, "__isabstractmethod__", False):
            raise BoatValueError(f"{name} has no `optimize` method of its own. {allowed}")
    elif not (
        issubclass(cls, Builtin) and getattr(cls, _PROTOCOLS[key]).__module__.startswith("boat_ms.")
    ):
        raise BoatValueError(
            f"{name} cannot be used in config[{key!r}]: BOAT's protocol for such operations "
            "needs PyTorch. Write it as a boat_ms.Method, register that, and name it in "
            "config['na_op']."
        )
    return cls


def _native(config: Mapping[str, Any], name: str, cls: type[Method]) -> Method:
    options, signature = keys.raw_section(config, name), inspect.signature(cls)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise BoatValueError(
            f"config[{name!r}] does not fit the method {name}: {error}. It takes "
            f"{', '.join(signature.parameters) or 'no options'}."
        ) from None
    return cls(**options)


def check(config: Mapping[str, Any], gm: Sequence[Any], na: Sequence[Any], steps: int) -> None:
    """Raise :class:`StatusError` unless these operations, or classes, make one method."""
    dynamics = {name_of(op) for op in gm}
    names = [type(op).__name__ if isinstance(op, Method) else name_of(op) for op in na]
    native = any(isinstance(op, Method) for op in na)
    finishers = set(names) - set(_MODIFIERS)
    skipped = keys.section(config, "RGT")["truncate_iter"]
    first, decay = keys.section(config, "GDA").values()
    truncate, mixing = "config['RGT']['truncate_iter']", "config['GDA']"

    def require(condition: Any, message: str) -> None:
        if not condition:
            raise StatusError(message)

    require(gm or na, "No method is chosen. Set config['fo_op'], or both 'gm_op' and 'na_op'.")
    if native:
        require(len(na) == 1, f"A native method stands alone in config['na_op'], not in {names}.")
    else:
        require(dynamics & {"NGD", "DM"}, "config['gm_op'] must contain NGD or DM.")
        require(
            len(finishers) == 1 or finishers in ({"IAD", "CG"}, {"IAD", "NS"}),
            "config['na_op'] must contain one of RAD, FD, IGA, CG, NS and IAD, or IAD with CG or "
            f"NS, and may add PTT, RGT and FOA. It has {names}.",
        )
    if "DM" in dynamics:
        require(
            names in (["RAD"], ["CG"]) and not native,
            f"With DM, config['na_op'] must be RAD or CG alone, not {names}.",
        )
        require(steps == 1, f"DM is a single loop: config['lower_iters'] must be 1, not {steps}.")
        require("DI" not in dynamics, "DM never restarts, so DI has no start to learn. Drop one.")
    require(
        "FOA" not in names or finishers <= {"IAD", "RAD"},
        f"FOA drops the second derivatives that {sorted(finishers)} is made of. Use it with IAD.",
    )
    require(
        not (dynamics & {"DM", "DI"} and keys.setting(config, "accumulate_grad")),
        "DM and DI carry one problem's state between iterations, so they cannot take the task "
        "lists of config['accumulate_grad'].",
    )
    require("RGT" not in names or skipped, f"With RGT, {truncate} must be at least 1.")
    require("FD" not in names or not skipped, f"With FD, {truncate} must be 0, not {skipped}.")
    require(
        not skipped or skipped < steps,
        f"{truncate} counts the steps that are not differentiated, so it must be below "
        f"config['lower_iters'], {steps}. It is {skipped}.",
    )
    require(0 <= first <= 1, f"{mixing}['alpha_init'] must be from 0 to 1, not {first}.")
    require(
        not first or 0 < decay <= 1,
        f"{mixing}['alpha_decay'] must be above 0 and at most 1, not {decay}.",
    )
    require(
        "GDA" not in dynamics or "DM" in dynamics or 0 < first < 1,
        f"With GDA, {mixing}['alpha_init'] must be above 0 and below 1, not {first}.",
    )
    require(
        "IAD" not in names or "DI" not in dynamics,
        "IAD and DI both learn the start of the lower steps. Drop one.",
    )


def check_shapes(lower: Sequence[Any], upper: Sequence[Any]) -> None:
    """IAD needs parameters that both levels hold, or that pair off in order."""
    if {id(q) for q in lower} & {id(q) for q in upper}:
        return
    shapes = [[q.shape for q in level] for level in (lower, upper)]
    if shapes[0] != shapes[1]:
        raise StatusError(
            "IAD learns the start of the lower steps, so both levels need the same model or "
            f"equal parameter shapes. The lower has {shapes[0]} and the upper {shapes[1]}."
        )
