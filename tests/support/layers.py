"""Compares the engine's version of a piece of MindSpore code with the stock one."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable
from boat_ms._engine.frontend import eager
from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._engine.ir import autodiff, foreign, passes, vmap
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Program, ordered, placeholder
from boat_ms._engine.transforms.space import Space

KEY = (0,)


def flat(result):
    if isinstance(result, Tensor):
        return result.astype(ms.float32).reshape(-1)
    return ops.cat([flat(part) for part in result if part is not None])


def close(ours, theirs, what, tolerance=1e-4, floor=0.01):
    ours, theirs = (np.concatenate([np.ravel(a) for a in side]) for side in (ours, theirs))
    assert np.isfinite(ours).all(), f"{what} is not finite"
    scale = np.abs(theirs).max(initial=floor)
    worst = np.abs(ours - theirs).argmax()
    assert abs(ours - theirs)[worst] <= tolerance * scale, (
        f"{what}: entry {worst} of {ours.size} is {ours[worst]}, not {theirs[worst]}"
    )


def execute(program, arrays, compiled=False):
    plain = Program(program.inputs, passes.decomposed(program.outputs))
    results = Executable(plain, backends.default(compiled))([Tensor(np.asarray(a)) for a in arrays])
    return [tensor.asnumpy().copy() for tensor in results]


class Traced:
    """``layer(*inputs)`` under a curved loss. Float arrays are parameters; the others, data."""

    def __init__(self, layer, *inputs, cell=None):
        cell = layer if isinstance(layer, nn.Cell) else cell
        self.layer, self.inputs = layer, [self._wrap(i, a) for i, a in enumerate(inputs)]
        self.data = [a for a in self.inputs if not isinstance(a, Parameter)]
        self.parameters = [a for a in self.inputs if isinstance(a, Parameter)]
        self.parameters += cell.trainable_params() if cell is not None else []
        Space(self.parameters)  # fills in lazy initial values
        self.function = UserFunction(lambda _: self.loss(), tuple(self.parameters), "the loss")
        self.trace = self.function.trace(None, self.data, KEY)[0]
        self.graph = self.trace.graph
        self.slopes = autodiff.gradient(self.graph.output, self.graph.parameters)

    @staticmethod
    def _wrap(i, array):
        if np.asarray(array).dtype.kind == "f":
            return Parameter(Tensor(np.array(array, np.float32)), name=f"input{i}")
        return Tensor(np.array(array))

    def loss(self, layer=None):
        out = flat((layer or self.layer)(*self.inputs))
        weights = Tensor(np.random.default_rng(0).uniform(0.5, 1.5, out.shape).astype("f"))
        return (out * weights * (1 + 0.25 * out * weights)).sum()

    def arguments(self):
        noise = Noise(KEY)
        drawn = [noise.draw(*draw) for draw in self.trace.draws]
        tensors = [*self.parameters, *self.data, *self.trace.captured, *drawn]
        return [tensor.asnumpy().copy() for tensor in tensors]

    def run(self, outputs, *more):
        """The values of these nodes, given pairs of a further input and its value."""
        program = self.graph.program(outputs, *(node for node, _ in more))
        return execute(program, [*self.arguments(), *(value for _, value in more)])

    def directions(self, seed=1):
        random = np.random.default_rng(seed)
        return [
            (placeholder(("direction", i), y.shape), np.asarray(random.normal(size=y.shape), "f"))
            for i, y in enumerate(self.graph.parameters)
        ]

    def hessian_product(self, directions):
        return autodiff.backward(
            self.slopes, [node for node, _ in directions], self.graph.parameters
        )

    def assert_derivative(self, outputs, claimed, directions, what):
        """Against a fourth-order difference, on the branches that the present point takes."""
        step = placeholder("step", ())
        moved = {
            y: y + step * d for y, (d, _) in zip(self.graph.parameters, directions, strict=True)
        }
        nodes = passes.decomposed(autodiff.pinned(outputs, moved))
        program = self.graph.program(nodes, *(node for node, _ in directions), step)
        run = Executable(program, backends.default(False))
        args = [Tensor(a) for a in (*self.arguments(), *(value for _, value in directions))]

        def at(h):
            parts = run([*args, Tensor(np.float32(h))])
            return np.concatenate([part.asnumpy().ravel() for part in parts]).astype(float)

        claimed, errors = np.concatenate([np.ravel(part) for part in claimed]), []
        for h in 1e-2, 1e-3, 1e-4:
            estimate = (8 * (at(h) - at(-h)) - at(2 * h) + at(-2 * h)) / (12 * h)
            allowed = 2e-3 * np.abs(estimate).max() + 5e-7 * np.abs(at(0)).max() / h + 1e-7
            errors.append(np.abs(claimed - estimate).max() / allowed)
            if errors[-1] <= 1:
                return
        raise AssertionError(f"{what} is off by {errors} times the allowance")

    def move(self):
        """Go to other parameters and, where the loss did not read them, other data."""
        random = np.random.default_rng(2)
        for q in self.parameters:
            ops.assign(q, Tensor(np.asarray(q.asnumpy() * random.uniform(0.8, 1, q.shape), "f")))
        for tensor, node in zip(list(self.data), self.graph.others, strict=False):
            if node not in self.trace.reads and tensor.ndim:
                other = Tensor(np.roll(tensor.asnumpy(), 1, 0))
                self.data, self.inputs = (
                    [other if item is tensor else item for item in items]
                    for items in (self.data, self.inputs)
                )


def check(
    layer,
    *inputs,
    cell=None,
    stock=None,
    stock_slope=True,
    uncompiled=True,
    random=False,
    reads=False,
):
    """Assert the value, both derivatives, the eager mode and the task axis of a layer.

    Args:
        layer: A Cell or a function.
        inputs: Its arguments, as NumPy arrays.
        cell: A Cell that the function uses, whose parameters count too.
        stock: What to compare with, if the layer cannot run outside a sandbox.
        stock_slope: False if MindSpore's own gradient is wrong or missing.
        uncompiled: False if MindSpore has no gradient to give the eager mode either.
        random: Whether the layer draws random numbers, so has no stock value to compare with.
        reads: Whether the layer needs a value on the host.
    """
    case = Traced(layer, *inputs, cell=cell)
    graph = case.graph
    unknown = [n for n in ordered([graph.output]) if n.op is foreign.FOREIGN and n.is_float]
    assert not unknown
    assert bool(case.trace.reads) == reads, case.trace.reads

    def reference():
        if random:
            with Sandbox(KEY, "running").active():
                return case.loss(), None
        if stock_slope:
            return ms.value_and_grad(lambda: case.loss(stock), None, case.parameters)()
        return case.loss(stock), None

    def compare(value, slopes):
        expected, gradient = reference()
        # The loss sums terms of size one and either sign, so its rounding does not shrink with it.
        close([value], [expected.asnumpy()], "the value", 2e-5, floor=1)
        if gradient is not None:
            close(slopes, [g.asnumpy() for g in gradient], "the gradient")

    directions = case.directions()
    n, outputs = (
        len(graph.parameters),
        [graph.output, *case.slopes, *case.hessian_product(directions)],
    )
    first, before = case.run(outputs, *directions), case.arguments()
    compare(first[0], first[1 : n + 1])
    if uncompiled:
        gradient = eager.value_and_gradients(case.function, None, KEY)[1]
        close(first[1 : n + 1], [g.asnumpy() for g in gradient], "the eager mode's gradient")
    if random or not stock_slope:
        slope = sum((g * d).sum() for g, (_, d) in zip(first[1:], directions, strict=False))
        case.assert_derivative([graph.output], [slope], directions, "the gradient")
    case.assert_derivative(case.slopes, first[n + 1 :], directions, "the Hessian product")

    case.move()
    second = case.run(outputs, *directions)
    compare(second[0], second[1 : n + 1])
    given = (*graph.parameters, *graph.others)
    tasks = {
        node: placeholder(("tasks", i), (2, *node.shape), node.dtype)
        for i, node in enumerate(given)
    }
    results = vmap.batched(outputs, tasks)
    results = [p.broadcast(a, (2, *b.shape)) for a, b in zip(results, outputs, strict=True)]
    stacked = [np.stack(pair) for pair in zip(before, case.arguments(), strict=True)]
    program = Program((*tasks.values(), *(node for node, _ in directions)), tuple(results))
    together = execute(program, [*stacked, *(value for _, value in directions)])
    looped = [np.stack(pair) for pair in zip(first, second, strict=True)]
    for part in slice(0, 1), slice(1, n + 1), slice(n + 1, None):
        close(together[part], looped[part], "the task axis")
    return case
