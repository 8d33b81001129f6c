"""The root of an equation, which a host function finds, with its implicit derivative."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from boat_ms._engine.ir import autodiff, foreign
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Op, Program, fresh, make


class Solver(foreign.Kernel):
    """From ``args`` to the vector ``y`` at which ``residual(y, *args)`` is zero."""

    residual: Program

    @abc.abstractmethod
    def transposed(self) -> Solver:
        """The solver of `adjoint(self.residual)`, the same one at each call."""

    def pullback(self, *args: object) -> foreign.Kernel:
        raise NotImplementedError("A root is differentiated before it is decomposed.")


def root(solver: Solver, args: Sequence[Node]) -> Node:
    return make(ROOT, args, (solver,), *solver.residual.inputs[0].kind)


def adjoint(residual: Program) -> Program:
    """``Jᵀu - g`` as a function of ``(u, g, y, *args)``, for the residual's Jacobian J in y."""
    u, g = (fresh(residual.inputs[0]) for _ in range(2))
    (product,) = autodiff.backward(residual.outputs, [u], residual.inputs[:1])
    return Program((u, g, *residual.inputs), (product - g,))


def _vjp(node: Node, g: Node, i: int) -> Node:
    """By the implicit function theorem. The linear solve is a root too, so this nests."""
    solver: Solver = node.params[0]
    u = root(solver.transposed(), [g, node, *node.args])
    return -autodiff.vjp(solver.residual.__call__, [node, *node.args], [u])[1 + i]


def _batch(node: Node, *args: Node) -> Node:
    def row(k: int) -> list[Node]:
        return [p.drop_axes(p.narrow(x, 0, k, k + 1), [0]) for x in args]

    return p.stack([root(node.params[0], row(k)) for k in range(args[0].shape[0])])


def _call(*args: Node | Solver) -> Node:
    *given, solver = args
    return foreign.call(solver, given, *solver.residual.inputs[0].kind)  # type: ignore[arg-type, union-attr]


ROOT = Op("root", vjp=_vjp, batch=_batch, decompose=_call)
