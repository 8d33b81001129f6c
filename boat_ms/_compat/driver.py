"""Runs a set of operations on the native optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mindspore import Parameter, nn
from mindspore.experimental import optim

from boat_ms._compat import feeds, keys, translation, values
from boat_ms._compat.builtin import Builtin, name_of, settings_of
from boat_ms._rules.families import family_of
from boat_ms.errors import BoatValueError
from boat_ms.methods import Method
from boat_ms.optimizers import _wording as wording
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.optimizers.outer import OuterOptimizer
from boat_ms.tasks import Tasks

#: Their schedules follow `current_iter`. PGDO's counts its own steps.
_SCHEDULED = {"VSO", "MESO", "DM"}
_OPTIONS = {
    "inner_options": ("callbacks", "constraints", "prox", "batch_norm", "mode", "check", "seed"),
    "outer_options": ("callbacks", "constraints"),
}


def required(config: Mapping[str, Any], key: str) -> Any:
    """One of the objects that a JSON file cannot hold."""
    if config.get(key) is None:
        raise BoatValueError(f"config[{key!r}] is missing. Set it before building the solvers.")
    return config[key]


def optimizer(config: Mapping[str, Any], level: str) -> Any:
    found = required(config, key := f"{level}_level_opt")
    if not isinstance(found, nn.Optimizer | optim.Optimizer):
        raise values.wrong(f"config[{key!r}]", found, "a MindSpore optimizer")
    return found


def held(config: Mapping[str, Any], level: str) -> list[Parameter]:
    """The parameters of a level's optimizer."""
    return list(family_of(optimizer(config, level)).parameters)


def _native_loss(objective: Callable[..., Any]) -> Callable[..., Any]:
    def loss(batch: Any, hyper: Any, model: Any) -> Any:
        return objective(feeds.from_batch(batch), hyper, model)

    return loss


def _native_mixture(objective: Callable[..., Any]) -> Callable[..., Any]:
    def loss(batch: Any, hyper: Any, model: Any) -> Any:
        lower, upper, alpha = feeds.from_batch(batch)
        return objective({**lower, "alpha": alpha}, upper, hyper, model)

    return loss


def _options(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    options: Mapping[str, Any] = keys.setting(config, key)
    for name in options:
        if name not in _OPTIONS[key]:
            raise values.wrong(f"A key of config[{key!r}]", name, " or ".join(_OPTIONS[key]))
    return options


def _left_out(config: Mapping[str, Any], level: str, chosen: Any) -> list[Parameter]:
    """What a level's optimizer holds beyond the level's list of variables."""
    if chosen is None:
        return []
    own, ids = held(config, level), {id(q) for q in chosen}
    rest = [q for q in own if id(q) not in ids]
    if len(rest) == len(own):
        raise BoatValueError(
            f"config['{level}_level_opt'] holds none of config['{level}_level_var']. Build the "
            "optimizer from those Parameters."
        )
    return rest


class Driver:
    """The two native levels behind a set of operations.

    Args:
        operations: Built-in operations, or a native method with those of ``gm_op``.
        owner: Has the attributes that BOAT gives an operation: the objectives, the models and
            ``solver_config``, and perhaps ``ll_var`` and ``ul_var``.
        steps: The number of lower steps.
    """

    def __init__(self, operations: Sequence[Any], owner: Any, steps: int) -> None:
        self._config = config = owner.solver_config
        self._builtins = [op for op in operations if isinstance(op, Builtin)]
        self._given = next((op for op in operations if isinstance(op, Method)), None)
        self.names = names = {name_of(op) for op in self._builtins}
        self._fixed = [
            *_left_out(config, "lower", getattr(owner, "ll_var", None)),
            *_left_out(config, "upper", getattr(owner, "ul_var", None)),
        ]
        #: Whether steps add the hypergradient to ``.grad`` and leave the upper parameters alone.
        self.holding = False
        self.inner = inner = InnerOptimizer(
            owner.ll_model,
            _native_loss(owner.ll_objective),
            optimizer(config, "lower"),
            # NGD steps a copy of the optimizer, whose state it drops.
            keep_optimizer_state="NGD" not in names or "DM" in names,
            **_options(config, "inner_options"),
        )
        mixed = config.get("gda_loss") if "GDA" in names else None
        self._mixture = None if mixed is None else _native_mixture(mixed)
        self.set_steps(steps)
        self._translated = self._settings()
        self.outer = OuterOptimizer(
            owner.ul_model,
            _native_loss(owner.ul_objective),
            optimizer(config, "upper"),
            inner,
            method=self._method(),
            **_options(config, "outer_options"),
        )

    def set_steps(self, steps: int) -> None:
        self.inner.steps = translation.lower_steps(self.names, values.count("lower_loop", steps))

    def _context(self) -> translation.Context:
        rate = self.inner.get_lr() if "NS" in self.names else None
        return translation.Context(self.inner.steps, rate, self._mixture)

    def _settings(self) -> tuple[translation.Settings, translation.Context]:
        return {name_of(op): settings_of(op) for op in self._builtins}, self._context()

    def _method(self) -> Method:
        settings, context = self._settings()
        return translation.translate(settings, self._given, context)

    def step(self, lower: Any, upper: Any, iteration: int, *, keep: bool = True) -> float:
        """One outer iteration, and its upper loss. Unless ``keep``, the lower model stays."""
        if not keep:
            return self.step_tasks([(lower, upper)], iteration)[0]
        with self._prepared(iteration) as run:
            return float(run(*self._batches(lower, upper)).outer_loss)

    def step_tasks(self, pairs: Sequence[tuple[Any, Any]], iteration: int) -> list[float]:
        """One outer iteration over tasks that all start from the lower model."""
        train, val = map(Tasks, zip(*(self._batches(*pair) for pair in pairs), strict=True))
        with self._prepared(iteration) as run:
            result = run(train, val)
        return list(result.task_losses) or [result.outer_loss] * len(pairs)

    def losses(self, lower: Any, upper: Any) -> tuple[float, float]:
        """The lower and the upper loss at the present parameters."""
        with self._chosen_only():
            return self.outer.losses(*self._batches(lower, upper))

    def _batches(self, lower: Any, upper: Any) -> tuple[Any, Any]:
        return feeds.to_batch(lower), feeds.to_batch(upper)

    @contextmanager
    def _prepared(self, iteration: int) -> Iterator[Callable[..., Any]]:
        outer, iteration = self.outer, values.count("current_iter", iteration)
        if (settings := self._settings()) != self._translated:
            outer.method, self._translated = self._method(), settings
        if self._given is not None or self.names & _SCHEDULED:
            outer.iteration = iteration
        words = translation.WORDING if self._given is None else translation.WORDING_FOR_NATIVE
        with self._chosen_only(), wording.using(words):
            yield outer.backward if self.holding else outer.step
        outer.skip_update()  # what is held is the user's to apply

    @contextmanager
    def _chosen_only(self) -> Iterator[None]:
        frozen = [q for q in self._fixed if q.requires_grad]
        for parameter in frozen:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad = True
