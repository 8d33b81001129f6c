"""A solver's result as a differentiable function of its arguments."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor
from scipy.sparse import linalg

from boat_ms._engine.backends import Executable, as_numpy, as_tensor
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.frontend.batch import copied, to_tensor
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import root
from boat_ms._engine.ir.graph import INPUT, Node, Program, ordered, placeholder, rewrite
from boat_ms._engine.transforms.nested.scope import Scope
from boat_ms._engine.transforms.space import cut, join
from boat_ms._mindspore import capture
from boat_ms._support import tree
from boat_ms.errors import BoatValueError, ConvergenceWarning

#: GMRES restarts after this many products, so it is exact for that many unknowns.
_RESTART, _RESTARTS = 200, 10


@dataclass(frozen=True)
class _Solver(root.Solver):
    residual: Program

    @functools.cached_property
    def evaluate(self) -> Executable:
        return Executable(self.residual, Interpreter(float64=True))

    @functools.cached_property
    def _transposed(self) -> root.Solver:
        return _Linear(_renamed(root.adjoint(self.residual)))

    def transposed(self) -> root.Solver:
        return self._transposed

    @property
    def runnable(self) -> Callable[..., Tensor]:
        dtype = self.residual.inputs[0].dtype
        return lambda *args: as_tensor(np.array(self.solve(list(map(as_numpy, args))), dtype))

    def solve(self, args: list[np.ndarray]) -> np.ndarray:
        """By default the solver has run already, and its result is the last argument."""
        return args[-1]


@dataclass(frozen=True)
class _Linear(_Solver):
    """For a residual that is affine in the unknown."""

    def solve(self, args: list[np.ndarray]) -> np.ndarray:
        size = self.residual.inputs[0].size
        offset = self.evaluate.run([np.zeros(size), *args])[0]
        if not (scale := np.linalg.norm(offset)) or not np.isfinite(scale):
            return offset

        def product(u: np.ndarray) -> np.ndarray:
            return (self.evaluate.run([u * scale, *args])[0] - offset) / scale

        matrix = linalg.LinearOperator((size, size), product, dtype=float)
        restart = min(size, _RESTART)
        u = linalg.gmres(matrix, -offset / scale, rtol=1e-7, restart=restart, maxiter=_RESTARTS)[0]
        if (left := np.linalg.norm(product(u) + offset / scale)) > 1e-4:
            warnings.warn(
                f"The linear system in the derivative of `implicit` keeps {left:.0e} of its "
                "residual, so the derivative is inexact. The residual's Jacobian in the solution "
                "is singular or badly conditioned there.",
                ConvergenceWarning,
                stacklevel=1,
            )
        return np.asarray(u * scale)


@dataclass(frozen=True)
class _Called(_Solver):
    """The user's solver, called whenever the graph runs."""

    solver: Callable[..., Any]
    #: Its arguments, with a node in place of each Tensor.
    arguments: Any = field(compare=False)
    #: The rest of them, which tell one call from another.
    constants: tuple[Any, ...]

    def solve(self, args: list[np.ndarray]) -> np.ndarray:
        given = tree.unflatten(self.arguments, [as_tensor(np.array(x)) for x in args], Node)
        parts = tree.leaves(_solution(self.solver(*given)))
        y = np.concatenate([as_numpy(part).ravel() for part in parts])
        _require_root(self, y, args)
        return y


def _require_root(solver: _Solver, y: np.ndarray, args: Sequence[Any]) -> None:
    """A root's residual is far smaller than that of a point nearby."""
    move = 0.05 * (np.abs(y).mean() or 1) * np.random.default_rng(0).standard_normal(y.shape)
    here, there = (solver.evaluate.run([point, *args])[0] for point in (y, y + move))
    if np.linalg.norm(here) > np.linalg.norm(there - here):
        warnings.warn(
            "The solver of `implicit` returned a point at which the residual is not near zero, so "
            "its derivative is wrong. Let it converge, and check that both solve the same problem.",
            ConvergenceWarning,
            stacklevel=1,
        )


def _solution(result: Any) -> Any:
    return tree.map(lambda y: copied([y])[0] if isinstance(y, Tensor) else to_tensor(y), result)


def _renamed(program: Program) -> Program:
    """With inputs that are the same in every trace, so that equal programs compare equal."""
    inputs = tuple(placeholder(("root", i), *x.kind) for i, x in enumerate(program.inputs))
    return Program(inputs, program(*inputs))


def solve(
    residual: Callable[..., Any], solver: Callable[..., Any], lasting: bool, /, *args: Any
) -> Any:
    """``solver(*args)``, with the derivative that ``residual(y, *args) = 0`` implies.

    A ``lasting`` solver holds no Tensor of this trace, so it can be called again later.
    """
    scope = Scope()
    tracer, table = scope.tracer, scope.tracer.variables
    tensors = tree.leaves(args, Tensor)
    with tracer.paused(), capture.suspended():
        found = _solution(solver(*tree.unflatten(args, copied(tensors), Tensor)))
        flat = as_tensor(np.concatenate([as_numpy(y).ravel() for y in tree.leaves(found)]))
    ys = tree.map(scope.vary, found, Tensor)
    # A Parameter among the arguments counts as its value.
    given = tree.map(lambda x: scope.vary(x * 1 if isinstance(x, Parameter) else x), args, Tensor)
    scope.run(residual, [ys, *given])
    unknowns, known = (
        [scope.variable(x) for x in tree.leaves(part, Tensor)] for part in (ys, given)
    )
    y = placeholder(object(), *join(*unknowns).kind)
    pieces = dict(zip(unknowns, cut(y, shapes=[x.shape for x in unknowns]), strict=True))
    (output,) = rewrite([p.cast(join(*scope.outputs), y.dtype)], pieces)
    if output.size != y.size:
        raise BoatValueError(
            f"The residual has {output.size} entries and the solver's result {y.size}. There must "
            "be one equation for each unknown."
        )
    others = [x for x in ordered([output]) if x.op is INPUT and x is not y and x not in known]
    operands = [*known, *others]

    def is_live(node: Node) -> bool:
        """Whether the solver sees the present value of what the residual reads by itself."""
        while node in table.origins and node not in table.mapped:
            node = table.origins[node]
        return isinstance(tracer.captured.get(node), Tensor)

    kernel: _Solver
    if lasting and all(map(is_live, others)):
        arguments = tree.unflatten(args, known, Tensor)
        constants = tuple(x for x in tree.leaves(arguments) if not isinstance(x, Node))
        kernel = _Called(_renamed(Program((y, *operands), (output,))), solver, arguments, constants)
    else:
        tracer.activity.impure = "a solver of `implicit` that may hold its Tensors"
        for node in operands:
            tracer.note_read(node)
        tracer.wrapped.add(id(flat))
        operands.append(tracer.node(flat))
        kernel = _Solver(
            _renamed(Program((y, *operands[:-1], placeholder(object(), *y.kind)), (output,)))
        )
        with tracer.paused():
            _require_root(kernel, as_numpy(flat), tracer.values(operands))
    nodes = cut(root.root(kernel, operands), shapes=[x.shape for x in unknowns])
    for tensor, node in zip(tree.leaves(found), table.resolved(nodes), strict=True):
        tracer.bind(tensor, node)
    return found
