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

from boat_ms._engine.frontend.noise import Noise
from boat_ms._mindspore import autograd, capture, compiler
from boat_ms.errors import BoatTypeError

Original = Callable[..., Any]
Substitute = Callable[..., Any]
#: ``step(carry, *rows)`` gives the next carry and an output.
Step = Callable[..., tuple[Sequence[Tensor], Tensor]]
_SUBSTITUTES: dict[tuple[type, str], Substitute] = {}
_REPLACEMENTS: dict[type, Callable[..., Any]] = {}
_LOCK = threading.RLock()


def substitutes(*owners: Any, method: str = "__call__") -> Callable[[Substitute], Substitute]:
    """Run ``function(sandbox, original, self, *args)`` in place of a method of stock classes.

    This is for what must be caught before it runs: randomness, side effects, missing kernels.
    """

    def register(function: Substitute) -> Substitute:
        _SUBSTITUTES.update({(owner, method): function for owner in owners})
        return function

    return register


@substitutes(*capture.GRADIENT_HOOKS)
def _hook(box: Sandbox, original: Original, op: Any, value: Any) -> Any:
    """A trace leaves hooks out. The self-check refuses one that changes a gradient."""
    return original(op, value) if box.on_bprop is None else value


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


def replacements() -> tuple[Any, ...]:
    return tuple(_REPLACEMENTS.items())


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

    def __init__(self, key: Sequence[int], batch_norm: str, *, replace: bool = True) -> None:
        self.noise = Noise(key)
        self.batch_norm = batch_norm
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
        #: Runs a loop for a substitute. A trace puts one in its place that records a Scan.
        self.scan: Callable[..., tuple[Sequence[Tensor], Tensor]] = eager_scan
        self._replacements = dict(_REPLACEMENTS) if replace else {}

    @property
    def replaced(self) -> bool:
        """Whether a replacement may have run."""
        return any(not issubclass(layer, nn.Cell) for layer in self._replacements) or any(
            isinstance(cell, tuple(self._replacements)) for cell in self.cells.values()
        )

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
            with _LOCK, plain, autograd.recording(False), capture.patched(patches):
                yield
        finally:
            for cell, training in modes.values():  # parents come before their children
                if cell.training != training:
                    cell.set_train(training)

    def _call_cell(self, original: Substitute, cell: nn.Cell, *args: Any, **kwargs: Any) -> Any:
        if (block := capture.recomputed(cell)) is not None:
            return block(*args, **kwargs)  # a second run would draw other dropout masks
        self.cells[id(cell)] = cell
        self.running.append(cell)
        try:
            if cell.has_bprop and issubclass(type(cell), tuple(self._replacements)):
                return cell.construct(*args, **kwargs)
            if cell.has_bprop and self.on_bprop is not None:
                return self.on_bprop(cell, args, kwargs, lambda: original(cell, *args, **kwargs))
            return original(cell, *args, **kwargs)
        finally:
            self.running.pop()
