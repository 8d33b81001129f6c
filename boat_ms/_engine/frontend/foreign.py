"""Operations that the engine has no rule for.

An unknown operation is differentiated by MindSpore's compiler. That is sometimes silently wrong, so
each derivative is compared with finite differences before it is used.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend import differences
from boat_ms._engine.ir.foreign import Kernel
from boat_ms._engine.ir.graph import Node
from boat_ms._mindspore import compiler
from boat_ms.errors import BoatWarning, UnsupportedOperationError

REMEDIES = (
    "Remedies: write it with other operations; give its Cell a stand-in with "
    '`boat.register_replacement`; or pass `mode="eager"` to the InnerOptimizer, which needs only '
    "first derivatives."
)


@dataclass(frozen=True)
class Foreign(Kernel):
    """A function of Tensors with one result. ``key`` says which; the rest is for probing it."""

    key: Hashable
    label: str = field(compare=False)
    #: Makes the function. That writes a file, and most results, such as saved means, go unused.
    define: Callable[[], Callable[..., Tensor]] = field(compare=False)
    example: Sequence[np.ndarray] = field(compare=False)
    order: int = 0
    #: For a derivative: of what, and in which argument.
    source: tuple[Foreign, int] | None = field(default=None, compare=False)

    @functools.cached_property
    def function(self) -> Callable[..., Tensor]:
        return self.define()

    @functools.cached_property
    def runnable(self) -> Callable[..., Tensor]:
        # Derivatives are compiled even in an interpreted graph: nested eager ones are wrong.
        runnable: Callable[..., Tensor] = ms.jit(self.function) if self.order else self.function
        return runnable

    def pullback(self, i: int, shape: tuple[int, ...], dtype: np.dtype) -> Foreign:
        found = _attempt(self, i, shape, dtype)
        if isinstance(found, str):
            raise UnsupportedOperationError(f"{found}\n{REMEDIES}")
        return found

    def vjp(self, node: Node, g: Node, i: int) -> Node:
        if self.order != 1 or not isinstance(_attempt(self, i, *node.kind), str):
            return super().vjp(node, g, i)
        assert self.source is not None
        primal, along = self.source
        _warn(self.label)
        return differences.pullback_vjp(primal, along, node, g, i, _takes_double(primal))


@functools.lru_cache(maxsize=256)
def _warn(label: str) -> None:
    warnings.warn(
        f"MindSpore has no sound second derivative of {label}, so differences of its gradient "
        "stand in. They are less exact, most of all near a kink or a pole. To avoid them, write "
        "it with other operations, or give its Cell a stand-in with `boat.register_replacement`.",
        BoatWarning,
        stacklevel=2,
    )


@functools.lru_cache(maxsize=256)
def _takes_double(foreign: Foreign) -> bool:
    """Whether it and its first derivatives have kernels for float64."""
    args = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in foreign.example]
    single = foreign.runnable(*map(Tensor, foreign.example)).asnumpy()
    try:
        with compiler.probing():
            out = foreign.runnable(*map(Tensor, args)).asnumpy()
            for i in (i for i, a in enumerate(args) if a.dtype.kind == "f"):
                if not isinstance(slope := _attempt(foreign, i, single.shape, single.dtype), str):
                    _run(slope, [*args, out])
    except (RuntimeError, TypeError, ValueError):
        return False
    return bool(out.dtype == np.float64)


@functools.lru_cache(maxsize=256)
def _attempt(foreign: Foreign, i: int, shape: tuple[int, ...], dtype: np.dtype) -> Foreign | str:
    """The pullback, or why there is none."""
    names = [f"a{n}" for n in range(len(foreign.example))]
    listed = ", ".join(names)
    slope = compiler.define(
        [*names, "g"], [f"return (f({listed}) * g).sum()"], {"f": foreign.function}
    )
    function = compiler.define(
        [*names, "g"], [f"return grad(f, {i})({listed}, g)"], {"f": slope, "grad": ms.grad}
    )
    cotangent = np.asarray(np.random.default_rng(0).standard_normal(shape), dtype)
    example = [*foreign.example, cotangent]
    order = foreign.order + 1
    result = Foreign(
        (foreign.key, i), foreign.label, lambda: function, example, order, (foreign, i)
    )
    which = "a first" if result.order == 1 else "a second"
    try:
        with compiler.probing():
            right = _agrees(foreign, result, i)
    except (RuntimeError, TypeError, ValueError, NotImplementedError) as error:
        return (
            f"MindSpore cannot compile {which} derivative of {foreign.label}.\n"
            f"It says: {compiler.summary(error)}"
        )
    if not right:
        return (
            f"MindSpore gives {which} derivative of {foreign.label} that disagrees with finite "
            "differences."
        )
    return result


def _run(foreign: Foreign, args: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(foreign.runnable(*map(Tensor, args)).asnumpy(), np.float64)


def _agrees(primal: Foreign, pullback: Foreign, i: int) -> bool:
    """Compare single entries, so that a kink spoils few of them and the rest cancel exactly."""
    random = np.random.default_rng(1)
    *given, cotangent = pullback.example
    # Traced values are often all zero, where a wrong derivative can look right.
    jittered = [
        np.asarray(a + 0.1 * (np.abs(a).mean() or 1) * random.standard_normal(a.shape), a.dtype)
        if a.dtype.kind == "f"
        else a
        for a in given
    ]
    try:
        args = jittered if np.isfinite(_run(primal, jittered)).all() else given
    except (RuntimeError, ValueError):
        args = given
    claimed, base = _run(pullback, [*args, cotangent]).ravel(), _run(primal, args)
    scale = float(np.abs(args[i]).mean()) or 1.0

    def matches(entry: int, step: float) -> bool:
        ends = [np.array(args[i]), np.array(args[i])]
        ends[0].flat[entry] += step
        ends[1].flat[entry] -= step
        high, low = (_run(primal, [*args[:i], end, *args[i + 1 :]]) for end in ends)
        width = float(ends[0].flat[entry]) - float(ends[1].flat[entry])
        slope = ((high - low) * cotangent).sum() / width
        rounding = 4e-7 * np.abs(base * cotangent)[high != low].sum() / width
        typical = np.abs(claimed).mean()
        return bool(abs(slope - claimed[entry]) <= 5e-3 * (abs(slope) + typical) + rounding + 1e-6)

    # Where most of the derivative is zero, a blind sample would meet nothing else.
    pools = np.arange(claimed.size), np.flatnonzero(claimed)
    entries = [e for pool in pools for e in random.choice(pool, min(pool.size, 8), replace=False)]
    passed = [any(matches(e, step * scale) for step in (1e-2, 1e-3)) for e in entries]
    return sum(passed) >= 0.8 * len(passed)
