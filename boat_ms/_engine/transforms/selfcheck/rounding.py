"""Measures how far rounding can move a program's results, so that it is not taken for a fault.

This is Monte Carlo arithmetic: every operation that rounds gets a random error of a few units in
its last place. Cancellation, ill-conditioning and kinks amplify those as they do the real ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms._engine.backends import Executable, Value
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.ir.graph import Node, Program
from boat_ms._engine.transforms.selfcheck.comparison import Arrays, distances
from boat_ms._engine.transforms.selfcheck.points import uniform
from boat_ms.errors import BoatValueError

_ROUNDING = {"Add", "Sub", "Mul", "RealDiv", "Pow", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sin"}
_ROUNDING |= {"Cos", "Tanh", "Sigmoid", "Softplus", "Erf", "sum", "cumsum", "foreign"}
#: The greatest relative error that is made, in float32 and in shorter types.
_FINE, _COARSE = 1e-6, 1e-3
#: A difference of up to this many times the measured one may be rounding.
_MARGIN, _SAMPLES = 4, 3


@dataclass(frozen=True)
class _Perturbed(Interpreter):
    seed: int = 0
    error: float = _FINE
    #: Whether products round their operands to ten bits.
    coarse_products: bool = False

    def kernel(self, node: Node) -> Callable[..., Any]:
        function, product = super().kernel(node), node.op.work is not None
        if not (node.is_float and (product or node.op.name in _ROUNDING)):
            return function
        random = np.random.default_rng([self.seed, node.size])
        reach = _COARSE if node.dtype.itemsize < 4 else self.error

        def moved(x: Any, reach: float) -> Any:
            error = (uniform(np.shape(x), random) - 0.5) * (2 * reach)
            error *= x != np.rint(x)  # counts and indices are exact
            return np.asarray(x * (1 + error), x.dtype)

        def perturbed(*args: Any) -> Any:
            if product and self.coarse_products:
                args = tuple(moved(x, _COARSE / 2) for x in args)
            return moved(function(*args), reach)

        return perturbed


def _has_coarse_products() -> bool:
    """Whether the device's products keep fewer bits than float32 has, as TF32 and HF32 do."""
    x = uniform((64, 64), np.random.default_rng(0)) - 0.5
    image, kernel = Tensor(x.T.copy().reshape(1, 64, 8, 8)), Tensor(x.reshape(64, 64, 1, 1))
    exact = x.astype(float) @ x.T
    products = ops.MatMul()(Tensor(x), Tensor(x.T.copy())), ops.Conv2D(64, 1)(image, kernel)
    return bool(
        distances([y.asnumpy() for y in products], [exact] * 2).max() > 1e-5 * np.linalg.norm(exact)
    )


def allowances(
    program: Program,
    args: Sequence[Value],
    results: Arrays,
    limit: int | None = None,
    arrange: Callable[[Arrays], Arrays] = list,
    error: float = _FINE,
) -> Iterator[np.ndarray]:
    """For each result, the distance that rounding explains. Each estimate costs one more run."""
    found, coarse = np.zeros(len(results)), _has_coarse_products()
    for seed in range(_SAMPLES):
        backend = _Perturbed(seed=seed, error=error, coarse_products=coarse)
        try:
            others = arrange(Executable(program, backend).run(args, limit))
        except BoatValueError:  # an index has been rounded out of range
            continue
        found = np.maximum(found, _MARGIN * distances(others, results))
        del others
        yield found


def unexplained(gaps: np.ndarray, estimates: Iterator[np.ndarray]) -> np.ndarray:
    """The places of the positive ``gaps`` that no estimate covers."""
    left = gaps > 0
    while left.any() and (allowed := next(estimates, None)) is not None:
        left = gaps > allowed
    return np.flatnonzero(left)
