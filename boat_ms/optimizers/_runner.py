"""Binds the losses to a step's batches, and runs the pure step: as one call wherever it can."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from boat_ms._bilevel import step
from boat_ms._bilevel.functions import UnboundError, UserFunctions
from boat_ms._bilevel.loss import Batch, Loss
from boat_ms._bilevel.objectives import Compiled, Minibatches
from boat_ms._bilevel.spec import LevelSpec, Link
from boat_ms._bilevel.state import OuterState
from boat_ms._bilevel.step import Inputs, MethodKey, Outputs
from boat_ms._engine.frontend.batch import FlatBatch, Stack, stack
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.jit import Jit
from boat_ms._engine.transforms.loops import UntraceableError
from boat_ms._rules.update import Proposal
from boat_ms.distributed._communicator import ALONE, Communicator
from boat_ms.methods import Method, Objective, State, _options
from boat_ms.methods._loop import Dynamics, InnerLoop
from boat_ms.optimizers import _interrupts, _loops, _shapes
from boat_ms.optimizers._grouping import Group
from boat_ms.optimizers._inner_level import JUDGING, TRAINING, VALIDATING, InnerLevel

# Entries. More than this many in a solve's batches are drawn one at a time.
_MOST_STACKED = 1 << 26


@contextlib.contextmanager
def session(spec: LevelSpec, name: str) -> Iterator[None]:
    """A stretch of work on lazy arrays, in the level's mode. The self-check calls it ``name``."""
    compiled, check = spec.mode == "compiled", name if spec.check else None
    with _interrupts.survivable(), lazy.session(compiled=compiled, check=check):
        yield


@dataclass(eq=False)
class Stage:
    """An inner level as one outer optimizer uses it."""

    level: InnerLevel
    link: Link
    method: Method
    #: The further functions that metrics and the method have needed.
    functions: dict[Hashable, Loss] = field(default_factory=dict)
    #: What the method asks for when it is traced, by its signature.
    requests: dict[Hashable, list[Any]] = field(default_factory=dict)

    def compile(self, function: Any, name: str, scalar: bool = True) -> Loss:
        if (key := (function, name, scalar)) not in self.functions:
            if len(self.functions) >= 16:
                self.functions.clear()
            self.functions[key] = self.link.compile(function, name, scalar=scalar)
        return self.functions[key]


@dataclass(frozen=True)
class Request:
    """How to run a step."""

    #: `step.hypergradient` or `step.adaptation`.
    function: Callable[[Inputs], Outputs]
    #: The loss at the end of the solves, by default the inner one.
    judge: Loss | None
    state: OuterState
    #: Whether the steps count and fire their callbacks, as those that will be committed do.
    commit: bool = False
    steps: int | None = None
    tasks: bool = False
    #: Draws the batch of each inner step after the first.
    next_batch: Callable[[], FlatBatch] | None = None
    #: The workers among which the samples are shared out.
    communicator: Communicator = ALONE
    details: bool = False
    proposal: Proposal | None = None
    debug_nans: bool = False

    @property
    def differentiates(self) -> bool:
        return self.function is step.hypergradient


class _Bound:
    """One level's losses on the batches of one group."""

    def __init__(self, stage: Stage, place: int, group: Group, request: Request) -> None:
        self.stage, self.request, self.place = stage, request, place
        level, method = stage.level, stage.method
        self.key = level.key(TRAINING, group.members, place)
        self.steps = level.steps if request.steps is None else request.steps
        self.steps = self.steps if level.spec.solver is None else min(self.steps, 1)
        #: Every objective that was bound, to tell afterwards what the step reads.
        self.objectives: list[Objective] = []
        self.functions = UserFunctions(
            method,
            level.spec.space,
            request.state.iteration,
            stage.compile,
            self._bind,
            request.communicator.several,
            group.train[place],
            group.val,
        )
        self.f = self.bind_inner(group.train[place])
        self.rate = stage.link.learned_rate(self.key)
        self._later: list[FlatBatch] = []
        traceable = _options.is_traceable(method)
        real = _options.real_steps(method, self.steps) if request.differentiates else self.steps
        self._draws = max(real - 1, 0) if request.next_batch else 0
        self.loop: Any = None
        if level.spec.solver is not None:
            self.loop = _loops.WithSolver
        elif request.debug_nans:
            self.loop = _loops.DebugNans
        elif request.commit and level.lifecycle.hooks:
            fires = level.may_fire(real * len(group.members)) or not traceable
            self.loop = _loops.WithCallbacks if fires else None
        learned = self.f if self.rate is None else self.rate.function
        self.traceable = traceable and self.loop is None and _compiled(self.f, learned)

    def _bind(self, loss: Loss, batch: Batch) -> Objective:
        self.objectives.append(self.request.communicator.bind(loss, batch, self.key))
        del self.objectives[4:-1]
        return self.objectives[-1]

    def bind_inner(self, batch: Batch) -> Objective:
        self.functions.train = batch
        return self._bind(self.stage.level.loss(self.stage.link), batch)

    def _level(
        self, dynamics: Dynamics, method: MethodKey, options: Any, state: State
    ) -> step.Level:
        level, link = self.stage.level, self.stage.link
        slots = None if link.restarts else level.state.slots
        slots = slots if slots is None else dynamics.first_slots | slots
        return step.Level(dynamics, self.steps, level.start(), slots, method, options, state)

    def _dynamics(self, later: Any, functions: Any, rows: int | None) -> Dynamics:
        level, link, request = self.stage.level, self.stage.link, self.request
        updates = link.updates(None if link.restarts else level.state.count, self.key, rows)
        moves = request.differentiates and not request.tasks
        slots, space = level.spec.first_slots(), level.spec.space
        return Dynamics(
            link.upstream, space, self.f, later, updates, slots, self.rate, functions, moves
        )

    def lazily(self, state: State) -> step.Level:
        """The inputs of a step on lazy arrays."""
        stage, request = self.stage, self.request
        dynamics = self._dynamics(request.next_batch and self._draw, self.functions, None)
        level = self._level(dynamics, MethodKey(None, stage.method), None, state)
        if self.loop is None:
            return level
        any_gradient = stage.method.allows_changed_gradients or not request.differentiates
        parts = stage.level, stage.link, self.functions, request.communicator, self.bind_inner
        return replace(
            level, loop=functools.partial(self.loop, _loops.Context(*parts, any_gradient))
        )

    def _draw(self, k: int) -> Objective:
        assert self.request.next_batch is not None
        if k == 0:
            return self.f
        return self.bind_inner(self._later.pop(0) if self._later else self.request.next_batch())

    def traced(self, state: State) -> step.Level:
        """The inputs of a compiled step."""
        numbers: list[float] = []
        method = MethodKey(_options.split(self.stage.method, numbers), self.stage.method)
        self.requests = self.stage.requests.setdefault(method.signature, [])
        functions = self.functions.prebound(self.requests, self.place)
        dynamics = self._dynamics(self._minibatches(), functions, self.steps)
        return self._level(dynamics, method, list(map(lazy.array, numbers)), state)

    def _minibatches(self) -> Minibatches | None:
        if not self._draws:
            return None
        f, first, draw = self.f, self.functions.train, self.request.next_batch
        assert isinstance(f, Compiled) and isinstance(first, FlatBatch) and draw is not None
        size = sum(getattr(array, "size", 1) for array in first.data)
        if f.oracles.reads or size * self._draws > _MOST_STACKED:
            raise UntraceableError
        self._later += [draw() for _ in range(self._draws - len(self._later))]
        if any(batch.signature != first.signature for batch in self._later):
            raise UntraceableError
        rows = stack([first, *self._later]).tensors
        return Minibatches(replace(f, data=list(map(lazy.array, rows))))


def _compiled(*objectives: Objective) -> bool:
    return all(isinstance(objective, Compiled) for objective in objectives)


@dataclass(frozen=True)
class Result:
    outputs: Outputs
    #: The outer loss, and each level's bound objectives, the inner loss first.
    F: Objective
    objectives: Sequence[Sequence[Objective]]
    #: What this step adds to `OuterState.shapes`.
    shape: str


class Runner:
    """Runs the steps of one optimizer, and keeps their traced forms."""

    def __init__(self) -> None:
        self._jits: dict[Any, Jit] = {f: Jit(f) for f in (step.hypergradient, step.adaptation)}
        #: As `OuterState.shapes`, for the work that changes no outer state.
        self._shapes: dict[str, int] = {}

    def run(self, stages: Sequence[Stage], group: Group, request: Request) -> Result:
        spec = stages[0].level.spec
        check = "the outer step" if request.differentiates else "the inner solve"
        with contextlib.ExitStack() as stack:
            for stage in stages:
                stack.enter_context(stage.level.showing())
            stack.enter_context(session(spec, check))
            bound = [_Bound(stage, i, group, request) for i, stage in enumerate(stages)]
            F = bound[-1].f
            if request.judge is not None:
                key = stages[-1].level.key(JUDGING, group.members)
                val = group.val
                if isinstance(val, FlatBatch) and any(level.loop for level in bound):
                    val = val.owned()  # a callback may refill it
                F = request.communicator.bind(request.judge, val, key)
            objectives = [F, *(level.f for level in bound)]
            shape = _shapes.name(group, [level.steps for level in bound], objectives)
            rare = not self._is_hot(shape, request)
            if request.debug_nans or (rare and not _shapes.compiles_parts(objectives)):
                lazy.interpret()
            elif rare:
                lazy.iterate_singly()
            judge = replace(F, apart=True) if rare and isinstance(F, Compiled) else F
            outputs = self._run(bound, judge, group, request)
        for level, solved in zip(bound, outputs.levels, strict=True):
            inner, link = level.stage.level, level.stage.link
            inner.spec.optimizer.require_rates(
                inner.updates_by(link, solved.end) * bool(solved.taken)
            )
            if request.commit and level.loop is not _loops.WithCallbacks:
                inner.lifecycle.view.step_count += solved.taken * len(group.members)
        return Result(outputs, F, [level.objectives for level in bound], shape)

    def value(self, stage: Stage, loss: Loss, batch: FlatBatch) -> float:
        """A loss at the present parameters."""
        level = stage.level
        with session(level.spec, loss.name):
            f = loss.bind(batch, level.key(VALIDATING))
            if not self._is_hot(_shapes.name(Group([], batch, [0]), [], [f]), None):
                lazy.interpret()
            return float(f.value(stage.link.upstream.read(), level.spec.space.read()))

    def _is_hot(self, shape: str, request: Request | None) -> bool:
        if request and request.commit and request.differentiates:
            return _shapes.is_hot(request.state.shapes, shape)
        hot = _shapes.is_hot(self._shapes, shape)
        self._shapes = _shapes.counted(self._shapes, shape)
        return hot

    def _run(self, bound: list[_Bound], F: Objective, group: Group, request: Request) -> Outputs:
        upstream, mapped = bound[0].stage.link.upstream, isinstance(group.val, Stack)
        inputs = Inputs(
            upstream.arrays(),
            (),
            F,
            request.state.iteration,
            request.tasks,
            len(group.members) if mapped else 0,
            request.details,
            request.proposal,
        )
        pairs = list(zip(bound, self._states(bound, inputs, request), strict=True))
        whole = isinstance(F, Compiled) and not F.apart
        while whole and all(level.traceable for level in bound):
            try:
                levels = [level.traced(state) for level, state in pairs]
                traced = replace(inputs, levels=levels, iteration=lazy.array(inputs.iteration))
                outputs: Outputs = self._jits[request.function](traced)
            except UnboundError as error:
                bound[error.args[0]].requests.append(error.args[1])
            except UntraceableError:
                break
            else:
                return outputs
        return request.function(replace(inputs, levels=[b.lazily(state) for b, state in pairs]))

    def _states(self, bound: list[_Bound], inputs: Inputs, request: Request) -> list[State]:
        states = []
        for i, (level, state) in enumerate(zip(bound, request.state.methods, strict=True)):
            method = level.stage.method
            if not request.differentiates or type(method).initial_state is Method.initial_state:
                state = state or {}
            elif state is None:
                # Apart, so that the first step's graph is like all later ones.
                with lazy.session(compiled=False):
                    levels = [replace(each.lazily({}), loop=InnerLoop) for each in bound]
                    state = step.initial_state(replace(inputs, levels=levels), i)
            if state and request.tasks and request.differentiates:
                raise method.refuse(
                    "it carries state between steps, and Tasks are new at each one."
                )
            states.append(state)
        return states
