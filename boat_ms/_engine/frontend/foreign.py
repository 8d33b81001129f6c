"""Operations that the engine has no rule for.

An unknown operation is differentiated by MindSpore's compiler. That is sometimes silently wrong, so
each derivative is compared with finite differences before it is used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.foreign import Kernel
from boat_ms._mindspore import compiler
from boat_ms.errors import UnsupportedOperationError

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
    function: Callable[..., Tensor] = field(compare=False)
    example: Sequence[np.ndarray] = field(compare=False)
    order: int = 0

    @functools.cached_property
    def runnable(self) -> Callable[..., Tensor]:
        # Derivatives are compiled even in an interpreted graph: nested eager ones are wrong.
        runnable: Callable[..., Tensor] = ms.jit(self.function) if self.order else self.function
        return runnable

    def pullback(self, i: int, shape: tuple[int, ...], dtype: np.dtype) -> Foreign:
        return _pullback(self, i, shape, dtype)


@functools.lru_cache(maxsize=256)
def _pullback(foreign: Foreign, i: int, shape: tuple[int, ...], dtype: np.dtype) -> Foreign:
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
    result = Foreign((foreign.key, i), foreign.label, function, example, foreign.order + 1)
    which = "a first" if result.order == 1 else "a second"
    try:
        with compiler.probing():
            right = _agrees(foreign, result, i)
    except (RuntimeError, TypeError, ValueError, NotImplementedError) as error:
        raise UnsupportedOperationError(
            f"MindSpore cannot compile {which} derivative of {foreign.label}.\n"
            f"It says: {compiler.summary(error)}\n{REMEDIES}"
        ) from None
    if not right:
        raise UnsupportedOperationError(
            f"MindSpore gives {which} derivative of {foreign.label} that disagrees with finite "
            f"differences.\n{REMEDIES}"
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
