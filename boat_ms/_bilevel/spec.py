"""An inner level's specification, alone and under the parameters that it is solved for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from boat_ms._bilevel import learned
from boat_ms._bilevel.loss import Key, Loss
from boat_ms._bilevel.objectives import Compiled, Hook, OfOuter
from boat_ms._bilevel.updates import LiveUpdates, tabled
from boat_ms._engine import backends
from boat_ms._engine.frontend.batch import take_apart
from boat_ms._engine.transforms import lazy, loops
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space
from boat_ms._rules import DifferentiableOptimizer, formulas
from boat_ms._rules.update import Form, Update, group_numbers
from boat_ms._support import checks
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import Setup

_NO_BATCH = take_apart(None)


@dataclass(frozen=True, eq=False)
class LevelSpec:
    """What an ``InnerOptimizer`` was built with."""

    model: Any
    space: Space
    optimizer: DifferentiableOptimizer
    #: An outside solver, for which ``optimizer`` is a stand-in.
    solver: Any
    projections: tuple[Any, ...]
    warm_start: bool
    keep_optimizer_state: bool
    learning_rate: Any
    transform: Any
    prox: Any
    micro_batch: int | None
    batch_norm: str
    mode: str
    check: bool
    _first_slots: dict[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in "warm_start", "keep_optimizer_state", "check":
            checks.choice(name, getattr(self, name), True, False)
        checks.choice("batch_norm", self.batch_norm, "running", "batch", "frozen")
        checks.choice("mode", self.mode, "compiled", "eager")
        if self.micro_batch is not None:
            checks.count("micro_batch", self.micro_batch, 1)
        for name in "transform", "prox":
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise BoatTypeError(
                    f"The inner {name} must be a function, not {getattr(self, name)!r}."
                )
        self.require_plain_descent()
        if self.mode == "compiled":
            backends.warm_up()

    def require_plain_descent(self) -> None:
        rule = self.optimizer.rule
        if self.prox is not None and (type(rule) is not formulas.SGD or rule.momentum):
            raise BoatValueError(
                "The inner `prox` needs SGD without momentum: after any other update, it would "
                "not minimise the penalty that it stands for."
            )

    def first_slots(self) -> dict[str, Array]:
        """The stock optimizer's state vectors, as they were when the rule first needed each."""
        for name in self.optimizer.slots:
            if name not in self._first_slots:
                parts = [np.ravel(part) for part in self.optimizer.initial(name)]
                self._first_slots[name] = lazy.array(np.concatenate(parts))
        return self._first_slots


class Link:
    """A level under ``upstream``: the outer parameters, and then those of any earlier levels."""

    def __init__(self, spec: LevelSpec, hyper: Any, upstream: Space) -> None:
        self.spec, self.hyper, self.upstream = spec, hyper, upstream
        #: For each inner parameter, whether it is upstream too, so an initialisation.
        self.shared = tuple(upstream.position(q) is not None for q in spec.space.parameters)
        #: Whether each solve starts with the optimizer's first state.
        self.restarts = any(self.shared) or not (spec.warm_start and spec.keep_optimizer_state)
        self._groups = group_numbers(spec.optimizer.groups)
        self._loss: Loss | None = None
        rate = learned.rate_function(spec.learning_rate, spec.optimizer.stock, spec.space, upstream)
        self.rate = rate and self._of_upstream(rate, "the inner rate", spec.mode)
        self._hooks = {
            name: (self._of_upstream(call, f"the inner {name}", "compiled", several=True), example)
            for name, (call, example) in learned.hooks(
                spec.transform, spec.prox, spec.space
            ).items()
        }
        self._keeps_stationary: dict[Any, bool] = {}

    def read_by_update(self, *, converged: bool = False) -> set[int]:
        """The ids of the upstream parameters that the update, or its fixed point, depends on."""
        parameters, key = self.upstream.parameters, Key((0,))
        found = {id(q) for q in parameters if self.spec.space.position(q) is not None}
        bound: list[Any] = [
            h.function for n, h in self.hooks(key).items() if n == "prox" or not converged
        ]
        for f in [*bound, *([self.rate.bind(_NO_BATCH, key)] if self.rate else [])]:
            if not isinstance(f, Compiled):
                return set(map(id, parameters))
            pairs = zip(parameters, f.oracles.x, strict=True)
            found |= {id(q) for q, node in pairs if node in f.oracles.smooth}
        return found

    def keeps_stationary_points(self, steps: int) -> bool:
        """Whether the transform gives zero for a gradient of zero, and for none of some others."""
        hook, space = self.hooks(Key((0,)))["transform"], self.spec.space
        if (known := (hook.function.oracles, steps)) not in self._keeps_stationary:
            noise = np.random.default_rng(0).standard_normal(space.size)
            probes = 0 * noise, 0 * noise + 1, 0 * noise - 1, 1e-6 * noise, 1e3 * noise
            with lazy.session(compiled=False):
                x, last = self.upstream.read(), loops.as_index(max(steps - 1, 0))
                zero, *others = (
                    space.join(hook(x, space.split(lazy.array(g)), last)).numpy() for g in probes
                )
            moves = all(g.any() for g in others) and others[-1].all() and others[-2].all()
            self._keeps_stationary[known] = bool(moves and not zero.any())
        return self._keeps_stationary[known]

    def compile(
        self, call: Callable[..., Any], name: str, *, scalar: bool = True, split: bool = False
    ) -> Loss:
        """A function like the loss, of this level's parameters and those upstream."""
        spec, shape = self.spec, "number" if scalar else "vector"
        options: Any = {"batch_norm": spec.batch_norm, "mode": spec.mode, "check": spec.check}
        options["micro_batch"] = spec.micro_batch if split else None
        return Loss(call, self.hyper, spec.model, self.upstream, spec.space, name, shape, **options)

    def _of_upstream(self, call: Any, name: str, mode: str, several: bool = False) -> Loss:
        # Not of the inner parameters, so that one which both levels hold gets its gradient.
        spaces, shape = (self.upstream, Space([])), "list" if several else "vector"
        options: Any = {"batch_norm": self.spec.batch_norm, "mode": mode, "check": self.spec.check}
        return Loss(call, self.hyper, self.spec.model, *spaces, name, shape, **options)

    def loss(self, call: Callable[..., Any]) -> Loss:
        """The inner loss, which a callback may have replaced."""
        if self._loss is None or self._loss.call is not call:
            self._loss = self.compile(call, "the inner loss", split=True)
        return self._loss

    def forget(self) -> None:
        for loss in self._loss, self.rate, *(loss for loss, _ in self._hooks.values()):
            if loss is not None:
                loss.forget()

    def learned_rate(self, key: Key) -> OfOuter | None:
        return None if self.rate is None else OfOuter(self.rate.bind(_NO_BATCH, key))

    def hooks(self, key: Key) -> dict[str, Hook]:
        bound = {}
        for name, (loss, example) in self._hooks.items():
            function = loss.bind(example, key)
            if not isinstance(function, Compiled) or function.oracles.reads:
                raise BoatValueError(
                    f"The inner {name} reads a Tensor's value on the host (`if`, `float` or "
                    "`.asnumpy()`), so it cannot be differentiated. Use `ops.where` or `ops.clamp`."
                )
            bound[name] = Hook(function.without_data())
        return bound

    def form(self) -> Form:
        spec, learns = self.spec, self.rate is not None
        spec.require_plain_descent()
        frozen, shapes = spec.space.frozen(), spec.space.shapes
        return Form(spec.optimizer.rule, shapes, self._groups, frozen, spec.projections, learns)

    def updates(self, done: int | None, key: Key, steps: int | None) -> Callable[..., Update]:
        """The updates after ``done`` others, or after a restart for None.

        They are tables for this many steps or, for None, read from the optimizer at each one.
        """
        optimizer, hooks = self.spec.optimizer, self.hooks(key)
        optimizer.refresh()
        counts = optimizer.start if done is None else done, optimizer.start
        if steps is None:
            return LiveUpdates(optimizer, self.form, hooks, counts)
        return tabled(optimizer, self.form(), hooks, counts, steps)

    def setup(self, steps: int, *, tasks: bool) -> Setup:
        spec, rule = self.spec, self.spec.optimizer.rule
        shared = zip(spec.space.shapes, self.shared, strict=True)
        return Setup(
            steps=steps,
            warm_start=spec.warm_start,
            initialisation=any(self.shared),
            learned_rate=self.rate is not None,
            constrained=any(spec.projections) or spec.prox is not None,
            decoupled_decay=rule.decay and getattr(rule, "decoupled", False),
            tasks=tasks,
            outer_size=self.upstream.size,
            inner_size=spec.space.size,
            adaptive=type(rule) is not formulas.SGD,
            shared_size=sum(math.prod(shape) for shape, flag in shared if flag),
            outer_shapes=self.upstream.shapes,
            inner_shapes=spec.space.shapes,
            transformed=spec.transform is not None,
            proximal=spec.prox is not None,
        )
