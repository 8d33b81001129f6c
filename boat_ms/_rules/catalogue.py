"""The rule, options and state vectors of each stock optimizer that has a rule."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, get_context, nn
from mindspore.experimental import optim

from boat_ms._mindspore.optimizers import has_forward_hooks, quiet
from boat_ms._rules.base import Options, Rule
from boat_ms._rules.formulas import SGD, Adagrad, Adam, RMSProp
from boat_ms._rules.schedules import single
from boat_ms.errors import BoatTypeError, BoatWarning

__all__ = ["Entry", "entry_for", "eps_after_root", "is_patched", "warn_of_ignored_option"]

Groups = Sequence[Options]


@dataclass(frozen=True)
class Entry:
    """How to read one class of optimizer as a rule.

    Attributes:
        options: Reads one group's options, other than its settings, from the optimizer and (in
            ``experimental.optim``) the group's dict.
        rule: Picks the rule for all groups' options and settings.
        slots: The optimizer's attribute for each state vector.
        counter: Its attribute that counts steps, if any.
    """

    options: Callable[[Any, Any], dict[str, float]]
    rule: Callable[[Groups], Rule]
    slots: Mapping[str, str]
    counter: str | None = "global_step"


def _on_cpu() -> bool:
    return get_context("device_target") == "CPU"


def _any(groups: Groups, key: str) -> bool:
    return any(group[key] for group in groups)


def _sgd(groups: Groups) -> Rule:
    momentum, nesterov = _any(groups, "momentum"), _any(groups, "nesterov")
    mixed = momentum and any(not g["momentum"] or bool(g["nesterov"]) != nesterov for g in groups)
    dampened = momentum and _any(groups, "dampening")
    return SGD(momentum=momentum, nesterov=nesterov, dampened=dampened, mixed=mixed)


def _rmsprop(groups: Groups) -> Rule:
    momentum = _any(groups, "momentum")
    mixed = momentum and not all(group["momentum"] for group in groups)
    return RMSProp(momentum=momentum, mixed=mixed, centered=_any(groups, "centered"))


def _adamw(groups: Groups) -> Rule:
    if len({bool(group["amsgrad"]) for group in groups}) > 1:
        raise _refusal("AdamW with amsgrad in only some of its groups")
    return Adam(amsgrad=_any(groups, "amsgrad"), corrected_eps=True, decoupled=True)


def _adam_options(optimizer: Any, _: Any) -> dict[str, float]:
    amsgrad = getattr(optimizer, "use_amsgrad", False)
    return {
        "beta2": single(optimizer.beta2.item()),
        "eps": single(optimizer.eps.item()),
        "amsgrad": amsgrad,
        # The AMSGrad kernel has no Nesterov form.
        "nesterov": getattr(optimizer, "use_nesterov", False) and not amsgrad,
    }


def _keys(*keys: str) -> Callable[[Any, Any], dict[str, float]]:
    return lambda _, group: {key: float(group[key]) for key in keys}


def _betas(_: Any, group: Any) -> dict[str, float]:
    return {"beta2": group["betas"][1], "eps": group["eps"], "amsgrad": group["amsgrad"]}


_ADAM_SLOTS = {"mean": "exp_avg", "square": "exp_avg_sq", "largest": "max_exp_avg_sq"}

_ENTRIES: dict[type, Entry] = {
    nn.SGD: Entry(
        lambda o, _: {"dampening": o.dampening, "nesterov": o.nesterov},
        _sgd,
        {"buffer": "accum", "fresh": "stat"},
    ),
    # This kernel and RMSProp's fill their buffer even at a momentum of zero.
    nn.Momentum: Entry(
        lambda o, _: {"nesterov": o.use_nesterov and not _on_cpu()},
        lambda groups: SGD(momentum=True, nesterov=_any(groups, "nesterov")),
        {"buffer": "moments"},
    ),
    nn.RMSProp: Entry(
        lambda o, _: {"alpha": o.decay, "eps": o.epsilon, "centered": o.centered},
        lambda groups: RMSProp(momentum=True, centered=_any(groups, "centered"), classic=True),
        {"square": "ms", "mean": "mg", "buffer": "moment"},
    ),
    nn.Adam: Entry(
        _adam_options,
        lambda groups: Adam(nesterov=_any(groups, "nesterov"), amsgrad=_any(groups, "amsgrad")),
        {"mean": "moment1", "square": "moment2", "largest": "vhat"},
    ),
    nn.AdamWeightDecay: Entry(
        _adam_options,
        lambda _: Adam(corrected=False, decoupled=True),
        {"mean": "moments1", "square": "moments2"},
    ),
    nn.Adagrad: Entry(
        # The epsilon is built into the kernel.
        lambda o, _: {"eps": 1e-8, "accumulate": o.opt.update_slots or _on_cpu()},
        lambda groups: Adagrad(accumulate=_any(groups, "accumulate"), classic=True),
        {"square": "accum"},
    ),
    optim.SGD: Entry(
        _keys("dampening", "nesterov"), _sgd, {"buffer": "accum", "fresh": "stat"}, None
    ),
    optim.RMSprop: Entry(
        _keys("alpha", "eps", "centered"),
        _rmsprop,
        {"square": "mean_square", "mean": "mean_grad", "buffer": "moment"},
        None,
    ),
    optim.Adam: Entry(_betas, lambda _: Adam(), _ADAM_SLOTS, "state_step"),
    optim.AdamW: Entry(_betas, _adamw, _ADAM_SLOTS, "state_step"),
    optim.Adagrad: Entry(
        _keys("eps", "lr_decay"),
        lambda groups: Adagrad(annealed=_any(groups, "lr_decay")),
        {"square": "accum"},
        "step_t",
    ),
}

# The methods through which a stock `construct` does its work.
_STEP_METHODS = (
    "__call__",
    "construct",
    "implementation",
    "decay_weight",
    "_decay_weight",
    "scale_grad",
    "gradients_centralization",
    "get_lr",
    "get_weight_decay",
    "_apply_adam",
)


def eps_after_root(like: np.ndarray) -> np.ndarray:
    """Return where, in an array of this shape, ``nn.RMSProp`` adds epsilon after the root.

    The CPU kernel does so in its vectorised blocks, and adds it under the root in the remainder.
    This is its pattern on one thread. After its fifth step it tries splits between threads,
    which move up to a block per thread to the other form.
    """
    width = _block_width() if like.dtype == np.float32 else None
    blocked = like.size // width * width if width else 0
    return np.reshape(np.arange(like.size) < blocked, like.shape)


@cache
def _block_width() -> int | None:
    """Ask the RMSProp kernel for the width of its blocks, which depends on the processor."""
    size = 127  # Leaves a remainder of one less than the width, which is a power of two.
    y = Parameter(Tensor(np.zeros(size, np.float32)), name="probe")
    with quiet():
        # With g = 1, no memory and an epsilon of 3, the step is 1/2 in the remainder, else 1/4.
        nn.RMSProp([y], 1.0, decay=0.0, epsilon=3.0)((Tensor(np.ones(size, np.float32)),))
    remainder = int(np.sum(y.asnumpy() < -0.375))
    return remainder + 1 if remainder < size else None


def _refusal(what: str) -> BoatTypeError:
    return BoatTypeError(
        f"The inner level cannot differentiate through {what}. Use SGD, Momentum, Adam, "
        "AdamWeightDecay, RMSProp or Adagrad from mindspore.nn, or SGD, Adam, AdamW, RMSprop or "
        "Adagrad from mindspore.experimental.optim."
    )


def entry_for(optimizer: Any) -> Entry:
    """Return the entry of an optimizer, or refuse one whose steps its rule would not match."""
    cls = type(optimizer)
    base = next((base for base in cls.__mro__ if base in _ENTRIES), None)
    if base is None:
        raise _refusal(f"{cls.__module__}.{cls.__name__}")
    for name in _STEP_METHODS:
        if getattr(cls, name, None) is not getattr(base, name, None) or name in vars(optimizer):
            raise _refusal(f"{cls.__name__}, which overrides {base.__name__}.{name}")
    if any(vars(optimizer).get("grad_centralization_flags", ())):
        raise _refusal(f"{cls.__name__} with grad_centralization")
    if vars(optimizer).get("use_offload"):
        raise _refusal(f"{cls.__name__} with use_offload")
    return _ENTRIES[base]


def is_patched(optimizer: Any) -> bool:
    """Whether this object, as opposed to its class, has a step method or a hook of its own."""
    return not vars(optimizer).keys().isdisjoint(_STEP_METHODS) or has_forward_hooks(optimizer)


def warn_of_ignored_option(optimizer: Any) -> None:
    """Warn if an inner optimizer has an option that MindSpore accepts to no effect."""
    cls = type(optimizer)
    if ignored := _ignored_option(optimizer):
        warnings.warn(
            f"MindSpore's {cls.__name__} ignores {ignored[0]}, and so does the inner level, which "
            f"takes the same steps. {ignored[1]}",
            BoatWarning,
            stacklevel=4,
        )


def _ignored_option(optimizer: Any) -> tuple[str, str] | None:
    """Return an option that the stock optimizer accepts to no effect, and the remedy."""
    if isinstance(optimizer, optim.Adam) and _any(optimizer.param_groups, "amsgrad"):
        return "amsgrad", "nn.Adam(use_amsgrad=True) honours it."
    if isinstance(optimizer, nn.Adam) and optimizer.use_amsgrad and optimizer.use_nesterov:
        return "use_nesterov beside use_amsgrad", "Choose one of the two."
    if isinstance(optimizer, nn.Momentum) and optimizer.use_nesterov and _on_cpu():
        return "use_nesterov on the CPU", "nn.SGD(nesterov=True) honours it."
    if isinstance(optimizer, nn.Adagrad) and not optimizer.opt.update_slots and _on_cpu():
        return "update_slots=False on the CPU", "For steps of a fixed scale, use nn.SGD."
    return None
