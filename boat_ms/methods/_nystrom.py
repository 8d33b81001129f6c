"""Implicit differentiation with a low-rank Hessian."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods import _requirements as require
from boat_ms.methods._base import Setup
from boat_ms.methods._bilevel import Bilevel
from boat_ms.methods._implicit import Implicit, Solver


@dataclass
class Nystrom(Implicit):
    """Implicit differentiation with ``H ~ H[:, S] H[S, S]^-1 H[S, :] + rho I``.

    ``S`` is a set of ``rank`` coordinates, drawn anew at each outer step. This suits a Hessian
    with a few large eigenvalues; the directions that it misses are scaled by ``1 / rho``.

    Hataya and Yamada 2023, *Nyström Method for Accurate and Scalable Implicit Differentiation*.

    Args:
        rank: The number of columns. Each costs a Hessian product and the memory of one model.
        rho: The curvature assumed in all other directions.
        seed: Seeds the choice of columns.

    Example:
        >>> import boat_ms as boat
        >>> method = boat.Nystrom(rank=10, rho=0.01)
    """

    rank: int = 10
    _: KW_ONLY
    rho: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        require.count(self, "rank", 1)
        require.positive(self, "rho")
        require.count(self, "seed")

    def check(self, setup: Setup) -> None:
        self.__post_init__()
        super().check(setup)

    def solve(self, hessian: linalg.Matvec, b: Array, iteration: int = 0) -> linalg.Solution:
        return linalg.nystrom(hessian, b, rank=self.rank, rho=self.rho, seed=(self.seed, iteration))

    def _solver(self, problem: Bilevel) -> Solver:
        return functools.partial(self.solve, iteration=problem.iteration)
