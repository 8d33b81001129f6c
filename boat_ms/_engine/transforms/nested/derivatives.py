"""Gradients and Jacobians, with the arguments and results of MindSpore's own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mindspore import Parameter, Tensor

from boat_ms._engine.frontend.batch import to_tensor
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import vmap
from boat_ms._engine.ir.graph import Node, fresh, rewrite
from boat_ms._engine.transforms.nested.scope import Scope
from boat_ms._support import tree
from boat_ms.errors import BoatTypeError, BoatValueError

Function = Callable[..., Any]
Weights: TypeAlias = Parameter | tuple[Parameter, ...] | None


class Gradient(NamedTuple):
    """The options of ``mindspore.grad`` and ``ops.GradOperation``."""

    #: The arguments to differentiate by. "all" means each Tensor among them.
    positions: tuple[int, ...] | str | None
    weights: Weights = None
    has_aux: bool = False
    return_ids: bool = False
    #: Whether the last argument is the cotangent, and whether to give the value too.
    sens_param: bool = False
    value: bool = False


class Linearization(Scope):
    """A function that has been run so that it can be differentiated."""

    def __init__(self, fn: Function, args: Sequence[Any], kwargs: Any, options: Gradient) -> None:
        super().__init__()
        given, self.positions = [*args, *kwargs.values()], _positions(options, args, kwargs)
        for i in self.positions:
            if isinstance(given[i], float):
                given[i] = Tensor(given[i])
            given[i] = tree.map(self.vary, given[i], Tensor)
        #: The arguments and the weights, with a variable in place of each Tensor.
        self.arguments = [tree.map(self.variable, given[i], Tensor) for i in self.positions]
        self.weights = tree.map(lambda q: self.variable(self.vary(q)), options.weights, Parameter)
        self.variables: list[Node] = tree.leaves([self.arguments, self.weights], Node)
        if not any(x.is_float for x in self.variables) and options.weights != ():
            raise BoatTypeError(
                "There is no floating-point Tensor among the arguments to differentiate by. Cast "
                "that argument to float32, or name another with `grad_position`."
            )
        self.run(fn, given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))
        if options.has_aux and not (isinstance(self.result, tuple) and len(self.result) > 1):
            raise BoatValueError("With has_aux=True, the function must return a tuple of several.")
        #: The part of the result that is differentiated, and its nodes.
        self.primal = self.result[0] if options.has_aux else self.result
        self.ends = self.nodes(self.primal)

    def pull_back(self, cotangents: Any = None) -> tuple[list[Any], Any]:
        """The gradients of the arguments and of the weights. Cotangents are ones by default."""
        if cotangents is None:
            seeds = [p.full(x.shape, 1, x.dtype) for x in self.ends]
        else:
            seeds = self.matched(cotangents, self.ends, "cotangent", "result")
        grads = self.finish(self.backward(self.ends, seeds, self.variables))
        return tuple(tree.unflatten([self.arguments, self.weights], grads, Node))

    def push_forward(self, tangents: Sequence[Node]) -> list[Node]:
        """The transpose of the pullback, which is linear in its cotangents."""
        self.differentiated_twice()
        seeds = [fresh(x) for x in self.ends]
        found = self.backward(self.backward(self.ends, seeds, self.variables), tangents, seeds)
        return list(rewrite(found, {x: p.zeros_like(x) for x in seeds}))

    def matched(self, given: Any, like: Sequence[Node], noun: str, other: str) -> list[Node]:
        """The nodes of these Tensors, one with the shape of each of ``like``."""
        tensors = [x if isinstance(x, Tensor) else to_tensor(x) for x in tree.leaves(given)]
        require_shapes([x.shape for x in tensors], like, noun, other)
        pairs = zip(tensors, like, strict=True)
        return [p.cast(self.tracer.node(x), y.dtype) for x, y in pairs]

    @property
    def aux(self) -> Any:
        return self.result[1] if len(self.result) == 2 else self.result[1:]


def require_shapes(shapes: Sequence[Any], like: Sequence[Node], noun: str, other: str) -> None:
    if list(shapes) != [x.shape for x in like]:
        raise BoatValueError(
            f"Give one {noun} for each {other}, with its shape: {[x.shape for x in like]}, and "
            f"not {list(shapes)}."
        )


def _positions(options: Gradient, args: Sequence[Any], kwargs: Any) -> Sequence[int]:
    if isinstance(options.positions, str):
        return [i for i, x in enumerate([*args, *kwargs.values()]) if isinstance(x, Tensor)]
    if max(positions := options.positions or (), default=-1) >= len(args):
        raise BoatValueError(
            f"grad_position has {max(positions)}, but the function was given {len(args)} "
            "positional arguments. To differentiate by weights alone, pass grad_position=None."
        )
    return [i for i in positions if tree.leaves(args[i], Tensor) or isinstance(args[i], float)]


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def gradient(fn: Function, options: Gradient, /, *args: Any, **kwargs: Any) -> Any:
    cotangents = None
    if options.sens_param:
        args, cotangents = (args, kwargs.pop("sens")) if "sens" in kwargs else (args[:-1], args[-1])
    run = Linearization(fn, args, kwargs, options)
    of_args, of_weights = run.pull_back(cotangents)
    if options.return_ids:
        of_args, supply = (
            list(zip(run.positions, of_args, strict=True)),
            iter(tree.leaves(of_weights)),
        )
        of_weights = tree.map(lambda q: (q.name, next(supply)), options.weights, Parameter)
    grads = tuple(of_args) if options.positions == "all" else _one_or_all(of_args)
    if options.weights is not None:
        grads = of_weights if options.positions is None else (grads, of_weights)
    if options.value:
        return run.result, grads
    return (grads, run.result[1:]) if options.has_aux else grads


def vjp(fn: Function, options: Gradient, /, *args: Any) -> Any:
    run = Linearization(fn, args, {}, options)

    def pull_back(*cotangents: Any) -> Any:
        of_args, of_weights = run.pull_back(cotangents)
        return tuple(of_args) if options.weights is None else (tuple(of_args), of_weights)

    return (run.primal, pull_back, run.aux) if options.has_aux else (run.primal, pull_back)


def jvp(fn: Function, has_aux: bool, /, args: Sequence[Any], tangents: Any) -> Any:
    run = Linearization(fn, args, {}, Gradient(tuple(range(len(args))), has_aux=has_aux))
    found = run.push_forward(run.matched(tangents, run.variables, "tangent", "input"))
    pushed = tree.unflatten(run.primal, run.finish(found), Tensor)
    return (run.primal, pushed, run.aux) if has_aux else (run.primal, pushed)


def jacobian(fn: Function, options: Gradient, /, *args: Any) -> Any:
    """For each result and each argument, a Tensor with the axes of the one and then the other."""
    run, blocks = Linearization(fn, args, {}, options), []
    for end in run.ends:
        seed = fresh(end)
        basis = p.reshape(p.one_hot(p.arange(end.size), end.size), (end.size, *end.shape))
        rows = vmap.batched(
            run.backward([end], [seed], run.variables), {seed: p.cast(basis, end.dtype)}
        )
        for x, row in zip(run.variables, rows, strict=True):
            blocks.append(p.reshape(p.broadcast(row, (end.size, *x.shape)), end.shape + x.shape))
    supply = iter(run.finish(blocks))

    def of_result(_: Tensor) -> Any:
        own = itertools.islice(supply, len(run.variables))
        return _one_or_all(tree.unflatten(run.arguments, own, Node))

    found = tree.map(of_result, run.primal, Tensor)
    found = _one_or_all(found) if isinstance(run.primal, tuple) else found
    return (found, run.aux) if options.has_aux else found


def hessian_product(
    fn: Function, weights: Weights, /, vectors: Any, *args: Any, **kwargs: Any
) -> Any:
    statistics = dict((box := Scope().tracer.box).statistics)
    run = Linearization(fn, args, kwargs, Gradient(None, weights))
    box.statistics = statistics  # a solve takes many products at one point
    run.differentiated_twice()
    if [x.size for x in run.ends] != [1]:
        raise BoatValueError(
            f"The function returned shapes {[x.shape for x in run.ends]}. A Hessian needs one "
            "number: end it with `.mean()` or `.sum()`."
        )
    grads = run.backward(run.ends, [p.full(x.shape, 1, x.dtype) for x in run.ends], run.variables)
    directions = run.matched(vectors, run.variables, "vector", "weight")
    found = run.finish(run.backward(grads, directions, run.variables))
    return tree.unflatten(run.weights, found, Node)
