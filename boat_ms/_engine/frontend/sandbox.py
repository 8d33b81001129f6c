"""Runs a user's loss so that it is repeatable and changes nothing.

Patches last for one call, and only this thread sees them, so the user's own code never does.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from boat_ms._engine.frontend import bfloat16, guards
from boat_ms._engine.frontend.missing import explaining_missing_kernels
from boat_ms._engine.frontend.noise import Noise
from boat_ms._mindspore import autograd, capture, compiler
from boat_ms._support import tree
from boat_ms.errors import BoatTypeError, UnsupportedOperationError

Original = Callable[..., Any]
Substitute = Callable[..., Any]
#: ``step(carry, *rows)`` gives the next carry and an output.
Step = Callable[..., tuple[Sequence[Tensor], Tensor]]
_SUBSTITUTES: dict[tuple[type, str], Substitute] = {}
#: The places whose substitutes stand in for a missing kernel.
_MISSING: set[tuple[type, str]] = set()
_REPLACEMENTS: dict[type, Callable[..., Any]] = {}
_LOCK = threading.RLock()
_ACTIVE = capture.Current()


def substitutes(
    *owners: Any, method: str = "__call__", missing: bool = False
) -> Callable[[Substitute], Substitute]:
    """Run ``function(sandbox, original, self, *args)`` in place of a method of stock classes.

    This is for what must be caught before it runs: randomness, side effects, missing kernels.
    One for a ``missing`` kernel also runs under `Sandbox.supplying`.
    """

    def register(function: Substitute) -> Substitute:
        _SUBSTITUTES.update({(owner, method): function for owner in owners})
        _MISSING.update((owner, method) for owner in owners if missing)
        return function

    return register


@substitutes(*capture.GRADIENT_HOOKS)
def _hook(box: Sandbox, original: Original, op: Any, value: Any) -> Any:
    if box.on_hook is None:
        return original(op, value)
    if isinstance(op, ops.InsertGradientOf | ops.HookBackward):  # which hides its function
        box.on_hook(getattr(op, "f", None), f"in {op.name}", [value], 0)
    return value


@substitutes(Tensor, method="register_hook")
def _register_hook(box: Sandbox, original: Original, tensor: Tensor, hook: Any) -> Any:
    if box.on_hook is None or isinstance(tensor, Parameter):
        return original(tensor, hook)
    box.on_hook(hook, "on a Tensor", [tensor], 0)
    return original(Parameter(0.0), hook)  # only for its handle


def register_replacement(layer: type, replacement: Callable[..., Any] | None) -> None:
    """Compute a layer by another function, inside the optimizers only.

    Use this for a layer of your own that has no sound second derivative. The self-check compares
    the replacement's value with the layer's. Losses that were already traced are traced again.

    Args:
        layer: A ``Cell`` or ``Primitive`` class.
        replacement: ``replacement(layer_instance, *inputs)``, written with ordinary MindSpore
            operations. None removes the replacement.
    """
    if not (isinstance(layer, type) and any("__call__" in vars(base) for base in layer.__mro__)):
        raise BoatTypeError(f"`layer` must be a Cell or Primitive class, not {layer!r}.")
    if replacement is None:
        _REPLACEMENTS.pop(layer, None)
    elif callable(replacement):
        _REPLACEMENTS[layer] = replacement
    else:
        raise BoatTypeError(f"`replacement` must be a function or None, not {replacement!r}.")


def is_active() -> bool:
    return _ACTIVE.get() is not None


def replacements() -> tuple[Any, ...]:
    return tuple(_REPLACEMENTS.items())


def write_error(target: Parameter) -> UnsupportedOperationError:
    return UnsupportedOperationError(
        f"The loss writes to Parameter {target.name!r}. A loss is evaluated many times for each "
        "step, so it may only store a metric: in the whole of a non-trainable Parameter that its "
        "result does not depend on. Move the write elsewhere, for example to a callback."
    )


def eager_scan(
    step: Step, carry: Sequence[Tensor], arrays: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """The last carry and the stacked outputs of ``step`` over the rows of the arrays."""
    outputs = []
    for rows in zip(*map(ops.unstack, arrays), strict=True):
        carry, output = step(carry, *rows)
        outputs.append(output)
    return carry, ops.stack(outputs)


class Sandbox:
    """One call of a loss."""

    def __init__(
        self, key: Sequence[int], batch_norm: str, *, replace: bool = True, quick: bool = False
    ) -> None:
        self.noise = Noise(key)
        self.batch_norm = batch_norm
        #: Whether the engine may stand in for a slow kernel.
        self.quick = quick
        #: ``report(name, op, args, result)`` tells a trace of an operation that ran unseen.
        self.report: Callable[..., None] = lambda *args: None
        #: By id: each running statistic, and the value that a real step would give it.
        self.statistics: dict[int, tuple[Parameter, Tensor]] = {}
        #: By id: each sparse Tensor made in this call, and the Tensors that it was made of.
        self.sparse: dict[int, tuple[Any, dict[str, Any]]] = {}
        #: By id: the Parameters that may have views, through which nothing must be written.
        self.viewed: dict[int, Parameter] = {}
        #: Every Cell that was called, and those now running.
        self.cells: dict[int, nn.Cell] = {}
        self.running: list[nn.Cell] = []
        #: ``on_bprop(cell, args, kwargs, call)`` runs a Cell that brings its own derivative.
        self.on_bprop: Callable[..., Any] | None = None
        #: ``on_hook(hook, place, args, changed)`` hears of each gradient hook that it leaves out.
        self.on_hook: Callable[..., None] | None = None
        #: By id: the statistics that the loss wrote itself, such as metrics. It must not read them.
        self.stored: dict[int, Parameter] = {}
        #: ``on_store(parameter)`` hears of each such write.
        self.on_store: Callable[[Parameter], None] = lambda parameter: None
        #: A block that a trace does not see.
        self.paused: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        #: Runs a loop for a substitute. A trace puts one in its place that records a Scan.
        self.scan: Callable[..., tuple[Sequence[Tensor], Tensor]] = eager_scan
        #: Runs a block under ``Cell.recompute``. A trace puts one in its place that records that.
        self.recompute: Callable[..., Any] = lambda block, /, *args, **kw: block(*args, **kw)
        #: Whether it is `supplying`.
        self.outside = False
        self._replacements = dict(_REPLACEMENTS) if replace else {}

    @property
    def replaced(self) -> bool:
        """Whether a replacement may have run."""
        return any(not issubclass(layer, nn.Cell) for layer in self._replacements) or any(
            isinstance(cell, tuple(self._replacements)) for cell in self.cells.values()
        )

    def store(self, target: Parameter, value: Any) -> Parameter:
        """Note a write to a Parameter, which is allowed for one that only holds a metric."""
        if target.requires_grad:
            raise write_error(target)
        value = value if isinstance(value, Tensor) else Tensor(value)
        self.statistics[id(target)] = (target, value.astype(target.dtype).reshape(target.shape) * 1)
        self.stored[id(target)] = target
        self.on_store(target)
        return target

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        modes: dict[int, tuple[nn.Cell, bool]] = {}

        def set_train(original: Substitute, cell: nn.Cell, *args: Any, **kwargs: Any) -> Any:
            for _, member in cell.cells_and_names():
                modes.setdefault(id(member), (member, member.training))
            return original(cell, *args, **kwargs)

        patches: dict[tuple[type, str], Substitute] = {
            (nn.Cell, "__call__"): self._call_cell,
            (nn.Cell, "set_train"): set_train,
            **{place: functools.partial(f, self) for place, f in _SUBSTITUTES.items()},
        }
        for layer, function in self._replacements.items():
            method = "construct" if issubclass(layer, nn.Cell) else "__call__"
            patches[layer, method] = lambda _, *args, _f=function, **kwargs: _f(*args, **kwargs)
        try:
            # MS_JIT=0 makes the user's `ms.jit` functions and graph mode run as plain Python.
            plain = compiler.environment("MS_JIT", "0")
            with (
                _LOCK,
                _ACTIVE.set(self),
                guards.running_a_loss(),
                plain,
                compiler.blocking(),
                autograd.recording(False),
                capture.patched(patches),
                capture.patched(bfloat16.PATCHES),
                explaining_missing_kernels(),
            ):
                yield
        finally:
            for cell, training in modes.values():  # parents come before their children
                if cell.training != training:
                    cell.set_train(training)

    @contextlib.contextmanager
    def supplying(self) -> Iterator[None]:
        """Only stand in for missing kernels, in code that is no loss and may change anything."""
        self.outside = True

        def call(original: Substitute, cell: nn.Cell, *args: Any, **kwargs: Any) -> Any:
            result = original(cell, *args, **kwargs)
            compiler.synchronize()  # so that an error is raised within its Cell
            return result

        patches: dict[tuple[type, str], Substitute] = {(nn.Cell, "__call__"): call}
        patches |= {place: functools.partial(_SUBSTITUTES[place], self) for place in _MISSING}
        plain = compiler.environment("MS_JIT", "0")
        with (
            _LOCK,
            plain,
            capture.patched(patches),
            capture.patched(bfloat16.PATCHES),
            explaining_missing_kernels(),
        ):
            yield
            compiler.synchronize()

    def _call_cell(self, original: Substitute, cell: nn.Cell, *args: Any, **kwargs: Any) -> Any:
        if (block := capture.recomputed(cell)) is not None:
            # Not by MindSpore, whose second run would draw other dropout masks.
            whole = isinstance(block, nn.Cell)  # else it is the inside of the Cell now running
            return self.recompute(block, *args, **kwargs) if whole else block(*args, **kwargs)
        if capture.asks_to_recompute(cell):
            original = functools.partial(self.recompute, original)
        self.cells[id(cell)] = cell
        self.running.append(cell)
        try:
            if cell.has_bprop and issubclass(type(cell), tuple(self._replacements)):
                return cell.construct(*args, **kwargs)
            if cell.has_bprop and self.on_bprop is not None:
                return self.on_bprop(cell, args, kwargs, lambda: original(cell, *args, **kwargs))
            result = original(cell, *args, **kwargs)
            if self.on_hook is not None:
                self._report_hooks(self.on_hook, cell, args, result)
            return result
        finally:
            self.running.pop()

    @staticmethod
    def _report_hooks(report: Callable[..., None], cell: nn.Cell, args: Any, result: Any) -> None:
        place, results = f"on Cell {type(cell).__name__}", tuple(tree.leaves(result, Tensor))
        before, after = capture.backward_hooks(cell)
        for hook in before:
            report(hook, place, [cell, results], 1)
        for hook in after:
            report(hook, place, [cell, tuple(tree.leaves(args, Tensor)), results], 1)
