"""Implicit differentiation with a low-rank Hessian."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass

import numpy as np

from boat_ms import linalg
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg._nystrom import draw_columns, on_columns
from boat_ms.methods import _requirements as require
from boat_ms.methods._implicit import Implicit, Solver
from boat_ms.methods._problem import Bilevel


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

    def _check_options(self) -> None:
        require.count(self, "rank", 1)
        require.positive(self, "rho")
        require.count(self, "seed")

    def solve(self, hessian: linalg.Matvec, b: Array, iteration: int = 0) -> linalg.Solution:
        return linalg.nystrom(hessian, b, rank=self.rank, rho=self.rho, seed=(self.seed, iteration))

    def _solver(self, problem: Bilevel) -> Solver:
        if type(self).solve is not Nystrom.solve:
            return functools.partial(self.solve, iteration=problem.iteration)
        columns = problem.scheduled(_Columns(problem.start.y.shape[0], self.rank, self.seed))
        return lambda hessian, b: on_columns(hessian, b, columns, self.rho)


@dataclass(frozen=True)
class _Columns:
    size: int
    rank: int
    seed: int

    def __call__(self, iteration: int) -> np.ndarray:
        return draw_columns(self.size, self.rank, (self.seed, iteration))
